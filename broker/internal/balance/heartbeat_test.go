package balance

import (
	"strings"
	"testing"
)

func TestHeartbeatWithAnUnknownFieldIsRefusedByName(t *testing.T) {
	var refusal error
	request := []byte(`{"report":1,"history":1,"newer":1}`)
	new(Balancer).serveHeartbeat("n2", request, func(_ [][]byte, err error) { refusal = err })
	if refusal == nil || !strings.Contains(refusal.Error(), `"newer"`) {
		t.Errorf("the answer is %v", refusal)
	}
}
