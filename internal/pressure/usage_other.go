//go:build !linux && !darwin

package pressure

import "github.com/shardjob/shardjob/internal/model/admission"

func readProcessUsage() admission.Usage { return admission.Usage{} }

func readDescriptorUsage() admission.Usage { return admission.Usage{} }
