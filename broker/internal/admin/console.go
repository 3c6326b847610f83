package admin

import (
	"cmp"
	"embed"
	"net/http"
	"path"
)

// The console's files are public: they hold no data, and ask for a token when the API wants one.
//
//go:embed console
var consoleFiles embed.FS

// consolePolicy lets the page load only its own files, and has the browser refuse every way of
// turning a string into markup or script.
const consolePolicy = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; " +
	"base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; " +
	"trusted-types 'none'"

// consoleTypes doesn't depend on the machine's table, as package mime does.
var consoleTypes = map[string]string{
	".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml",
}

func consoleFile(r *request) (any, error) {
	name := cmp.Or(r.http.PathValue("file"), "index.html")
	body, err := consoleFiles.ReadFile("console/" + name)
	if err != nil {
		return nil, errNoRoute(r.http)
	}
	answer := newReply(http.StatusOK, consoleTypes[path.Ext(name)]+"; charset=utf-8", body)
	answer.header.Set("Content-Security-Policy", consolePolicy)
	answer.header.Set("Cache-Control", "no-cache")
	return answer, nil
}
