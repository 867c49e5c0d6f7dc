package cli

import (
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/model/record"
)

// printCallerResume prints the command that resumes the outermost of callers, if its run has ended without success.
func (a *app) printCallerResume(callers []admin.Caller) {
	if len(callers) == 0 || !callers[0].State.Final() || callers[0].State == admin.Succeeded {
		return
	}
	outermost := callers[0]
	a.out.printDiagnostic("The calling workflow %s continues only once it is resumed, with \"shardjob rerun %[1]s --fire %s%s\".",
		outermost.Workflow, record.At(outermost.FireTime), textIf(outermost.Request != "", " --request "+outermost.Request))
}
