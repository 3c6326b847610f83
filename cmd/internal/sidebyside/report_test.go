package main

import (
	"fmt"
	"testing"
)

func TestVerdicts(t *testing.T) {
	r := results{scenario: scenario{targets: []target{
		faster(nats, 2), faster(nats, 3.5), faster(natsSynced, 25), {Metric: rate, AtMost: 299},
	}}}
	for _, value := range []float64{900, 100, 300} {
		r.add(weir, []figure{{rate, value}})
	}
	r.add(nats, []figure{{rate, 90}})
	r.add(nats, []figure{{rate, 110}})
	want := "[3.00x nats, at least 2x: met 3.00x nats, at least 3.5x: MISSED at most 299: MISSED]"
	if got := fmt.Sprint(r.summarize()[0].Verdicts); got != want {
		t.Fatalf("got  %s\nwant %s", got, want)
	}
}
