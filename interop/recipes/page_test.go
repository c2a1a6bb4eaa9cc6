//go:build linux

package recipes

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	. "github.com/sluice/sluice/internal/testkit"
)

var (
	goBlock = regexp.MustCompile("(?s)```go\n(.*?)```")
	// afterImports matches the whole of a file's code.
	afterImports = regexp.MustCompile(`(?s)\nimport \(.*?\n\)\n\n(.*)`)
)

// The page's blocks are the recipes' files, without their imports.
func TestPageShowsTheTestedCode(t *testing.T) {
	var shown, tested []string
	for _, block := range goBlock.FindAllSubmatch(Must(os.ReadFile("../../docs/recipes.md")), -1) {
		shown = append(shown, string(block[1]))
	}
	for _, name := range append(Must(filepath.Glob("*.go")), "program/program.go") {
		if name != "doc.go" && !strings.HasSuffix(name, "_test.go") {
			tested = append(tested, string(afterImports.FindSubmatch(Must(os.ReadFile(name)))[1]))
		}
	}
	slices.Sort(shown)
	slices.Sort(tested)
	AssertEqual(t, "code in docs/recipes.md", shown, tested)
}
