package fanout

import (
	"encoding/json/jsontext"
	"fmt"

	"github.com/shardjob/shardjob/internal/fanoutstore"
	"github.com/shardjob/shardjob/internal/model/record"
)

const (
	// targetPageBytes is the size at which a plan or result page is full.
	targetPageBytes = 64 << 10
	// keyOverhead estimates what etcd stores for a page in addition to its value, in bytes.
	keyOverhead = 200
)

// encodedPlan is a plan as the values of its pages.
type encodedPlan struct {
	pages      []encodedPage
	taskCount  int
	totalBytes int64

	openPage      fanoutstore.PlanPage
	openPageBytes int
}

type encodedPage struct {
	lastIndex int
	value     string
}

func (p *encodedPlan) addTask(task jsontext.Value) error {
	if len(task) > MaxTaskBytes {
		return fmt.Errorf("it has %d bytes as JSON, and the limit is %d", len(task), MaxTaskBytes)
	}
	if p.totalBytes += int64(len(task)); p.totalBytes > MaxTotalBytes {
		return fmt.Errorf("the tasks up to it have %d bytes as JSON, and the limit is %d", p.totalBytes, MaxTotalBytes)
	}
	p.taskCount++
	p.openPage.Tasks = append(p.openPage.Tasks, task)
	if p.openPageBytes += len(task) + 1; p.openPageBytes >= targetPageBytes {
		p.closePage()
	}
	return nil
}

func (p *encodedPlan) closePage() {
	if len(p.openPage.Tasks) > 0 {
		p.pages = append(p.pages, encodedPage{lastIndex: p.taskCount - 1, value: record.Encode(&p.openPage)})
		p.openPage, p.openPageBytes = fanoutstore.PlanPage{First: p.taskCount}, 0
	}
}
