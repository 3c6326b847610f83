package metadata

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
)

const raftLogInterval = 30 * time.Second

// raftLogger writes Raft's log to zap. The group reports elections and membership itself, so Raft's errors become
// warnings and the rest becomes debug output. Raft repeats itself many times a second while a node is down, so each
// message appears at most once per raftLogInterval.
type raftLogger struct {
	hclog.Logger // discards the levels below Info
	ctx          context.Context
	log          *zap.Logger
	last         *sync.Map // message to time.Time
}

func newRaftLogger(ctx context.Context, log *zap.Logger) hclog.Logger {
	return raftLogger{hclog.NewNullLogger(), ctx, log.Named("raft"), new(sync.Map)}
}

func (l raftLogger) Info(message string, args ...any) { l.write(zap.DebugLevel, message, args) }
func (l raftLogger) Warn(message string, args ...any) { l.write(zap.DebugLevel, message, args) }

func (l raftLogger) Error(message string, args ...any) {
	// These are usual while a cluster starts, and before a snapshot is sent.
	if strings.Contains(message, "requestVote") || message == "failed to get log" {
		l.write(zap.DebugLevel, message, args)
	} else {
		l.write(zap.WarnLevel, message, args)
	}
}

func (l raftLogger) With(args ...any) hclog.Logger {
	l.log = l.log.With(raftFields(args)...)
	return l
}

func (l raftLogger) write(level zapcore.Level, message string, args []any) {
	if l.ctx.Err() != nil || !l.log.Core().Enabled(level) {
		return
	}
	if last, ok := l.last.Load(message); ok && time.Since(last.(time.Time)) < raftLogInterval {
		return
	}
	l.last.Store(message, time.Now())
	l.log.Log(level, message, raftFields(args)...)
}

func raftFields(args []any) (fields []zap.Field) {
	for ; len(args) >= 2; args = args[2:] {
		text := fmt.Sprint(args[1])
		if format, ok := args[1].(hclog.Format); ok && len(format) > 0 {
			text = fmt.Sprintf(fmt.Sprint(format[0]), format[1:]...)
		}
		fields = append(fields, zap.String(fmt.Sprint(args[0]), text))
	}
	return fields
}
