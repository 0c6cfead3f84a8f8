package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"html"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/forkd-go/forkd/client"
	"github.com/forkd-go/forkd/internal/durable"
	"github.com/forkd-go/forkd/internal/home"
)

func (a *app) consoleCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "console", Short: "Show the tree of snapshots and sandboxes in a browser", Args: arguments(0, 0),
		Long:    "Print a link that signs a browser in to the web console, and open it with $BROWSER\nor the desktop's browser. The link works once.",
		Example: "  forkd console\n  forkd console --no-open --tenant red",
	}
	noOpen := cmd.Flags().Bool("no-open", false, "only print the link")
	cmd.RunE = a.connected(func(ctx context.Context, c *client.Client, _ []string) error {
		link, err := c.ConsoleLink(ctx)
		if err != nil {
			return err
		}
		if !*noOpen && !a.json {
			if err := browse(link.URL); err != nil {
				note("No browser was opened: %v.", err)
			}
		}
		return a.report(link, func() {
			fmt.Println(link.URL)
			note("The link works once, until %s.", time.Unix(link.ExpiresAtUnix, 0).Format(time.TimeOnly))
		})
	})
	return a.reporting(cmd)
}

// browse starts a browser, if there is one, which outlives forkd and its terminal.
func browse(link string) error {
	program, _, _ := strings.Cut(os.Getenv("BROWSER"), ":")
	if os.Getenv("DISPLAY")+os.Getenv("WAYLAND_DISPLAY") != "" {
		program = cmp.Or(program, "xdg-open")
	}
	args := slices.DeleteFunc(strings.Fields(program), func(arg string) bool { return arg == "%s" })
	if len(args) == 0 {
		return nil
	}
	// sudo -E leaves us root if forkd's home is root's.
	var owner syscall.Stat_t
	if os.Geteuid() == 0 && syscall.Stat(os.Getenv("HOME"), &owner) == nil && owner.Uid != 0 {
		return errors.New("it would run as root in another user's HOME")
	}
	page, err := writeRedirect(link)
	if err != nil {
		return err
	}
	browser := exec.Command(args[0], append(args[1:], page)...)
	browser.Env = slices.DeleteFunc(os.Environ(), func(pair string) bool { return strings.HasPrefix(pair, "FORKD_TOKEN=") })
	browser.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	if err := browser.Start(); err != nil {
		return err
	}
	return browser.Process.Release()
}

// writeRedirect returns the URL of a private file that leads to the link. On the
// browser's command line, any user of the machine could read the link itself.
func writeRedirect(link string) (string, error) {
	dir, err := home.CacheDir()
	if err != nil {
		return "", err
	}
	if err := durable.MkdirAll(dir); err != nil {
		return "", err
	}
	page := url.URL{Scheme: "file", Path: filepath.Join(dir, "console.html")}
	content := `<!doctype html><meta http-equiv="refresh" content="0; url=` + html.EscapeString(link) + `">`
	return page.String(), durable.WriteFile(page.Path, []byte(content))
}
