package main

import (
	"context"
	"runtime"
	"runtime/debug"
)

// version is stamped into a release with -ldflags "-X main.version=v1.2.3".
var version string

// buildVersion falls back on what the Go toolchain recorded of the module or the checkout.
func buildVersion() string {
	if version != "" {
		return version
	}
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" && info.Main.Version != "(devel)" {
		return info.Main.Version
	}
	return "devel"
}

type versionCommand struct{ outputFlags }

func (c *versionCommand) Run(context.Context) error {
	platform := runtime.GOOS + "/" + runtime.GOARCH
	build := map[string]string{"version": buildVersion(), "go": runtime.Version(), "platform": platform}
	return c.print(build, func(t *table) { t.row("weir " + buildVersion() + " " + runtime.Version() + " " + platform) })
}
