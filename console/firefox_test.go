package console

import (
	"bytes"
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/chromedp/chromedp/kb"

	"github.com/shardjob/shardjob/internal/testing/testbed"
)

func TestMainPathsWorkInFirefox(t *testing.T) {
	t.Parallel()
	f := startFirefox(t)
	s := newProxiedSite(t)
	f.site = s.site
	s.checkMainPaths(f)
}

// jsonObject is the body of a WebDriver command.
type jsonObject map[string]any

// firefox is a WebDriver session of a real Firefox, through geckodriver.
type firefox struct {
	t    *testing.T
	url  string // of the session
	site *site
}

func startFirefox(t *testing.T) *firefox {
	program, driver := testbed.RequireProgram(t, "firefox-esr"), testbed.RequireProgram(t, "geckodriver")
	// Firefox has no switch for all its background requests. They go to this proxy, which loopback addresses bypass.
	proxy := httptest.NewServer(http.NotFoundHandler())
	t.Cleanup(proxy.Close)
	proxyPort := proxy.Listener.Addr().(*net.TCPAddr).Port
	address, home := testbed.ReserveAddr(t), t.TempDir()
	getPort := func(address string) string {
		_, port, _ := net.SplitHostPort(address)
		return port
	}
	cmd := exec.Command(driver, "--port", getPort(address), "--marionette-port", getPort(testbed.ReserveAddr(t)), "--profile-root", home)
	cmd.Env = append(os.Environ(), "HOME="+home, "MOZ_REMOTE_SETTINGS_DEVTOOLS=1") // it enables services.settings.server
	testbed.StartProcess(t, cmd)

	f := &firefox{t: t, url: "http://" + address}
	testbed.WaitUntilNoError(t, "geckodriver", func() error { return f.send(http.MethodGet, "/status", nil, new(jsonObject)) })
	var session struct{ SessionID string }
	checkNoError(t, f.send(http.MethodPost, "/session", jsonObject{"capabilities": jsonObject{"alwaysMatch": jsonObject{
		"acceptInsecureCerts": true,
		"moz:firefoxOptions": jsonObject{"binary": program, "args": []string{"-headless"}, "prefs": jsonObject{
			"network.proxy.type": 1, "network.proxy.failover_direct": false, "network.proxy.allow_bypass": false,
			"network.proxy.http": "127.0.0.1", "network.proxy.http_port": proxyPort,
			"network.proxy.ssl": "127.0.0.1", "network.proxy.ssl_port": proxyPort,
			"network.dns.disabled": true, "network.trr.mode": 5, "services.settings.server": "data:,#remote-settings-dummy/v1",
			"network.captive-portal-service.enabled": false, "network.connectivity-service.enabled": false,
			// These save processes.
			"dom.ipc.processPrelaunch.enabled": false, "fission.autostart": false, "dom.ipc.processCount": 1, "browser.newtabpage.enabled": false,
			"browser.newtab.preload": false, "extensions.webextensions.remote": false,
		}},
	}}}, &session))
	f.url += "/session/" + session.SessionID
	t.Cleanup(func() { checkNoError(t, f.send(http.MethodDelete, "", nil, new(jsonObject))) })
	return f
}

// send runs one command, and decodes its value into result.
func (f *firefox) send(method, path string, body jsonObject, result any) error {
	var encoded []byte
	if body != nil {
		encoded = must(json.Marshal(body))
	}
	response, err := (&http.Client{Timeout: 2 * testbed.WaitTimeout}).Do(must(http.NewRequest(method, f.url+path, bytes.NewReader(encoded))))
	if err != nil {
		return err
	}
	defer response.Body.Close()
	var envelope struct{ Value json.RawMessage }
	if err := json.NewDecoder(response.Body).Decode(&envelope); err != nil {
		return err
	}
	if response.StatusCode != http.StatusOK {
		return fmt.Errorf("%s %s: %s", method, path, envelope.Value)
	}
	return json.Unmarshal(envelope.Value, result)
}

func (f *firefox) open(path string) {
	f.t.Helper()
	checkNoError(f.t, f.send(http.MethodPost, "/url", jsonObject{"url": f.site.url + path}, new(jsonObject)))
}

// sendToElement runs a command on the element that selector matches, once there is one.
func (f *firefox) sendToElement(selector, command string, body jsonObject) {
	f.t.Helper()
	const referenceKey = "element-6066-11e4-a52e-4f735466cecf" // from the WebDriver specification
	f.waitForText(selector)
	var reference map[string]string
	checkNoError(f.t, f.send(http.MethodPost, "/element", jsonObject{"using": "css selector", "value": selector}, &reference))
	checkNoError(f.t, f.send(http.MethodPost, "/element/"+reference[referenceKey]+"/"+command, body, new(jsonObject)))
}

func (f *firefox) click(selector string) {
	f.t.Helper()
	f.sendToElement(selector, "click", jsonObject{})
}

func (f *firefox) pressKeys(selector, keys string) {
	f.t.Helper()
	f.sendToElement(selector, "value", jsonObject{"text": strings.NewReplacer(kb.Enter, "\ue007", kb.Escape, "\ue00c").Replace(keys)})
}

func (f *firefox) tryEvaluate(expression string) (text string, err error) {
	err = f.send(http.MethodPost, "/execute/sync", jsonObject{"script": "return Promise.resolve((" + expression + ")).then(String)", "args": []string{}}, &text)
	return text, err
}

func (f *firefox) evaluate(expression string) string {
	f.t.Helper()
	text, err := f.tryEvaluate(expression)
	checkNoError(f.t, err)
	return text
}

func (f *firefox) waitForText(selector string, parts ...string) {
	f.t.Helper()
	waitForElementText(f.t, f.tryEvaluate, selector, parts)
}
