package main

import (
	"reflect"
	"strings"
	"testing"
)

func TestBadFlagsAreRefusedWithTheCause(t *testing.T) {
	for args, want := range map[string]string{
		"--faults meteor":                      `"meteor" is not a fault`,
		"--faults bridge --target compose":     `"bridge" is not a fault of this target`,
		"--workloads kafka":                    "kafka",
		"--replication 1/1/1":                  "1/1/1",
		"--nodes 1":                            "needs --upgrade-from",
		"--nodes 2":                            "must be one of",
		"--binary nowhere":                     "nowhere",
		"--binary main.go --target compose":    "need --target processes",
		"--upgrade-from main.go --faults wipe": "leave --faults out",
		"--upgrade-from main.go --nodes 1 --replication 2/2/2": "leave --replication out",
		"--soak --faults wipe":                                 "has a load of its own",
		"--workloads poison --target compose":                  "needs --target processes",
		"--rate 0":                                             "must be above 0",
		"--duration 24h":                                       "run several seeds",
	} {
		if _, err := parse(strings.Fields(args)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %s", args, err, want)
		}
	}
}

func TestThePrintedCommandRepeatsTheSchedule(t *testing.T) {
	plan := func(args []string) (schedule, command string) {
		o, err := parse(append(args, "--plan"))
		if err != nil {
			t.Fatal(err)
		}
		var out strings.Builder
		if err := run(t.Context(), o, &out, &out); err != nil {
			t.Fatal(err)
		}
		return out.String(), o.command()
	}
	first, command := plan([]string{"--seed", "7", "--faults", "wipe,pause,bridge"})
	second, _ := plan(strings.Fields(command)[1:])
	if first != second || strings.Count(first, "  with a ") != 5 || !strings.Contains(first, "topic mixed-0") {
		t.Errorf("%s gives\n%s\nin place of\n%s", command, second, first)
	}
}

func TestThePrintedCommandHasEveryOptionThatDecidesARun(t *testing.T) {
	for _, args := range []string{
		"--seed 3 --duration 9s --target compose --faults wipe --workloads nats --rate 10 " +
			"--replication 2/2/2 --patience 5s",
		"--binary main.go --upgrade-from run.go --nodes 1 --max-stall 9s",
	} {
		first, err := parse(strings.Fields(args))
		if err != nil {
			t.Fatal(err)
		}
		if second, err := parse(strings.Fields(first.command())[1:]); err != nil || !reflect.DeepEqual(first, second) {
			t.Errorf("%s gives %+v, %v; want %+v", first.command(), second, err, first)
		}
	}
}
