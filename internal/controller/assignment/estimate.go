package assignment

import (
	"cmp"
	"math/bits"
)

const (
	// smoothingSamples is the number of samples over which a steady load is averaged.
	smoothingSamples = 32
	// A sample is an outlier if it differs from the estimate by over outlierFactor. shiftSamples consecutive
	// outliers on the same side are a shift of the load.
	outlierFactor, shiftSamples = 2, 3
	// A burst is consecutive outliers that ended without a shift. With recurringBursts of them among the last 32
	// samples, outliers are a part of the load: they count in full, and are no shift.
	recurringBursts = 3
)

// loadEstimate smooths one item's load samples. It averages over many of them, so that noise moves no item, and
// starts afresh after a shift, so that a hot spot is found within a few.
type loadEstimate struct {
	load        float64
	sampleCount int

	outlierCount int     // consecutive; negative for those below load
	outlierSum   float64 // without the first, whose window can span the shift
	burstEnds    uint32  // a bit for each of the last 32 samples, set if it ended a burst
}

func (e *loadEstimate) addSample(sample float64) {
	if e.sampleCount == 0 {
		*e = loadEstimate{load: sample, sampleCount: 1}
		return
	}
	// Clamping keeps a single spike from moving items.
	clamped := min(max(sample, e.load/outlierFactor), e.load*outlierFactor)
	side := cmp.Compare(sample, clamped)
	if e.burstEnds <<= 1; e.outlierCount != 0 && side*e.outlierCount <= 0 {
		e.burstEnds |= 1
	}
	isBursty := bits.OnesCount32(e.burstEnds) >= recurringBursts
	if isBursty {
		clamped = sample
	}
	switch previousCount := side * e.outlierCount; {
	case previousCount <= 0:
		e.outlierCount, e.outlierSum = side, 0
	case previousCount+1 >= shiftSamples && !isBursty:
		*e = loadEstimate{load: (e.outlierSum + sample) / float64(previousCount), sampleCount: min(previousCount, smoothingSamples)}
		return
	default:
		e.outlierCount, e.outlierSum = e.outlierCount+side, e.outlierSum+sample
	}
	e.sampleCount = min(e.sampleCount+1, smoothingSamples)
	e.load += (clamped - e.load) / float64(e.sampleCount)
}
