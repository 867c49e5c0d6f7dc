package console

import (
	"context"
	"fmt"
	"os/exec"
	"regexp"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/chromedp/cdproto/emulation"
	cdplog "github.com/chromedp/cdproto/log"
	"github.com/chromedp/cdproto/network"
	"github.com/chromedp/cdproto/runtime"
	"github.com/chromedp/chromedp"

	"github.com/shardjob/shardjob/internal/testing/testbed"
)

// chromium is the process that all tests share. It starts on first use.
var chromium struct {
	once sync.Once
	ctx  context.Context
	err  error
	stop func()
}

func TestMain(m *testing.M) {
	m.Run()
	if chromium.stop != nil {
		chromium.stop()
	}
}

func getChromium(t *testing.T) context.Context {
	program, err := exec.LookPath("chromium-headless-shell") // it has no browser UI, and so needs less CPU
	if err != nil {
		program = testbed.RequireProgram(t, "chromium")
	}
	chromium.once.Do(func() {
		options := append(chromedp.DefaultExecAllocatorOptions[:], chromedp.ExecPath(program), chromedp.DisableGPU,
			chromedp.Flag("disable-component-update", true), chromedp.Flag("disable-quic", true), chromedp.WindowSize(1360, 900),
			chromedp.Flag("host-resolver-rules", "MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"), chromedp.WSURLReadTimeout(testbed.WaitTimeout),
			// These start renderer processes that no test uses.
			chromedp.Flag("disable-features", "Translate,WebUIOmniboxPopup,WebUIOmniboxAimPopup,InitialWebUI,PreloadTopChromeWebUI,SpareRendererForSitePerProcess"),
			// Compiling hot code costs more than it saves in a short test.
			chromedp.Flag("js-flags", "--no-turbofan"),
			chromedp.Flag("process-per-site", true), chromedp.IgnoreCertErrors) // for httptest's certificate
		allocator, stop := chromedp.NewExecAllocator(context.Background(), options...)
		chromium.ctx, _ = chromedp.NewContext(allocator)
		chromium.stop, chromium.err = stop, chromedp.Do(chromium.ctx)
	})
	checkNoError(t, chromium.err)
	return chromium.ctx
}

// browser is a tab of a real Chromium. A script error, a CSP violation or a request to another site fails its test.
type browser struct {
	t    *testing.T
	ctx  context.Context
	site *site
}

// newBrowser opens a tab with its own cookies, cache and connections.
func newBrowser(t *testing.T, s *site) *browser {
	return openTab(getChromium(t), t, s, chromedp.WithNewBrowserContext())
}

// newTab opens a tab that shares b's cookies and connections.
func (b *browser) newTab() *browser {
	return openTab(b.ctx, b.t, b.site, chromedp.WithNewWindow(false))
}

var userInfoPattern = regexp.MustCompile(`^(\w+://)[^/]*@`)

func openTab(parent context.Context, t *testing.T, s *site, options ...chromedp.ContextOption) *browser {
	var mu sync.Mutex
	var violations []string
	ctx, closeTab := chromedp.NewContext(parent, append(options, chromedp.WithListener(func(event any) {
		mu.Lock()
		defer mu.Unlock()
		switch e := event.(type) {
		case *runtime.EventExceptionThrown:
			violations = append(violations, fmt.Sprint(e.ExceptionDetails.Text, e.ExceptionDetails.Exception))
		case *cdplog.EventEntryAdded:
			if e.Entry.Source == "security" {
				violations = append(violations, e.Entry.Text)
			}
		case *network.EventRequestWillBeSent:
			if url := userInfoPattern.ReplaceAllString(e.Request.URL, "$1"); strings.HasPrefix(url, "http") && !strings.HasPrefix(url, s.url) {
				violations = append(violations, "a request for "+url)
			}
		}
	}))...)
	t.Cleanup(func() {
		closeTab()
		mu.Lock()
		defer mu.Unlock()
		for _, fault := range violations {
			t.Errorf("in the browser: %s", fault)
		}
	})
	// Otherwise another test's window would take the focus.
	_, err := chromedp.Call(ctx, emulation.SetFocusEmulationEnabled, emulation.SetFocusEmulationEnabledParams{Enabled: true})
	checkNoError(t, err)
	return &browser{t, ctx, s}
}

func (b *browser) runActions(steps ...chromedp.Action[chromedp.Void]) {
	b.t.Helper()
	ctx, cancel := context.WithTimeout(b.ctx, time.Minute)
	defer cancel()
	checkNoError(b.t, chromedp.Do(ctx, steps...))
}

func (b *browser) open(path string) {
	b.t.Helper()
	b.runActions(chromedp.Navigate(b.site.url + path))
}

// click follows a link.
func (b *browser) click(selector string) {
	b.t.Helper()
	b.waitForText(selector)
	ctx, cancel := context.WithTimeout(b.ctx, time.Minute)
	defer cancel()
	_, err := chromedp.RunResponse(ctx, chromedp.Click(selector))
	checkNoError(b.t, err)
}

func (b *browser) pressKeys(selector, keys string) {
	b.t.Helper()
	b.runActions(chromedp.Focus(selector), chromedp.KeyEvent(keys))
}

// tryEvaluate returns the value of expression as a string. It awaits a promise.
func (b *browser) tryEvaluate(expression string) (string, error) {
	ctx, cancel := context.WithTimeout(b.ctx, testbed.WaitTimeout)
	defer cancel()
	return chromedp.Run(ctx, chromedp.Evaluate[string]("Promise.resolve(("+expression+")).then(String)", chromedp.EvalAwaitPromise))
}

func (b *browser) evaluate(expression string) string {
	b.t.Helper()
	text, err := b.tryEvaluate(expression)
	checkNoError(b.t, err)
	return text
}

// waitForUpdateScript starts a live update at once, and resolves after it.
const waitForUpdateScript = `new Promise((resolve) => {
	document.addEventListener("pageupdate", resolve, {once: true});
	document.dispatchEvent(new Event("visibilitychange"));
})`

// waitForUpdate waits for the page's next live update.
func (b *browser) waitForUpdate() {
	b.t.Helper()
	b.evaluate(waitForUpdateScript)
}

// waitForText waits for an element whose visible text contains all of parts.
func (b *browser) waitForText(selector string, parts ...string) {
	b.t.Helper()
	waitForElementText(b.t, b.tryEvaluate, selector, parts)
}

func waitForElementText(t *testing.T, evaluate func(string) (string, error), selector string, parts []string) {
	t.Helper()
	testbed.WaitUntilNoError(t, selector, func() error {
		text, err := evaluate(fmt.Sprintf("document.querySelector(%q).innerText ?? ''", selector))
		if err == nil {
			err = checkContainsAll(text, parts)
		}
		if err != nil {
			// Polling is costly, so the page reports its next change.
			_, _ = evaluate(`new Promise((resolve) => {
				const observer = new MutationObserver(() => resolve(observer.disconnect()));
				observer.observe(document, {subtree: true, childList: true, attributes: true, characterData: true});
				setTimeout(() => resolve(observer.disconnect()), 250);
			})`) // a navigation interrupts it
		}
		return err
	})
}
