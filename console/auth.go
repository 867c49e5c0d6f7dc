package console

import (
	"cmp"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"log/slog"
	"net"
	"net/http"
	"net/url"
	"path"
	"strings"
	"sync"
)

const tokenParameter = "token"

// getProcessToken returns the token of each console without a Config.Token. They share it, so that a
// browser stays signed in when the program replaces one.
var getProcessToken = sync.OnceValue(rand.Text)

// Token returns Config.Token or, if that is empty, the random token that the console requires.
func (c *Console) Token() string { return cmp.Or(c.config.Token, getProcessToken()) }

// logSignInLink logs only a random token. A configured one is a long-lived secret.
func (c *Console) logSignInLink() {
	if c.config.Token == "" && !c.config.Unguarded {
		link := strings.TrimSuffix(cmp.Or(c.config.URL, "."), "/") + "/?" + tokenParameter + "=" + c.Token()
		cmp.Or(c.config.Logger, slog.Default()).Info("sign in to the console", "link", link)
	}
}

// Guard applies the console's authentication to another handler. If Config.Token is empty, a path
// that ends in /metrics needs no token on loopback, since a scraper cannot know the random one.
func (c *Console) Guard(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if c.config.Token == "" && path.Base(r.URL.Path) == "metrics" && isLoopbackRequest(r) || c.authenticate(w, r) {
			next.ServeHTTP(w, r)
		}
	})
}

// authenticate reports whether to serve r. If not, it has written the response.
func (c *Console) authenticate(w http.ResponseWriter, r *http.Request) bool {
	if c.config.Unguarded {
		return true
	}
	session := newSessionCookie(r, c.Token())
	if equalSecrets(r.URL.Query().Get(tokenParameter), c.Token()) {
		session.Secure = c.isHTTPS(r)
		http.SetCookie(w, session)
		redirectWithoutToken(w, r)
		return false
	}
	if equalSecrets(getAuthorizationToken(r), c.Token()) {
		return true
	}
	for _, cookie := range r.CookiesNamed(session.Name) {
		if equalSecrets(cookie.Value, session.Value) {
			return true
		}
	}
	challenge := `Basic realm="Shardjob: any name, and the token as the password", charset="UTF-8"`
	// A page's script reports outdated credentials itself. Basic would open a password dialog at every poll.
	if r.Header.Get("X-Requested-With") != "" && (len(r.CookiesNamed(session.Name)) > 0 || getAuthorizationToken(r) != "") {
		challenge = "Bearer"
	}
	w.Header().Set("WWW-Authenticate", challenge)
	http.Error(w, "The token is missing or wrong. Open the sign-in link from the console's log, "+
		"or send the token as a bearer token or as the password with any user name.", http.StatusUnauthorized)
	return false
}

// newSessionCookie returns the cookie of a signed-in browser. Browsers send it to every port of the
// host, so its name includes the port and its value does not reveal token, which also opens logs.
func newSessionCookie(r *http.Request, token string) *http.Cookie {
	mac := hmac.New(sha256.New, []byte(token))
	mac.Write([]byte("shardjob console session"))
	return &http.Cookie{
		Name: "shardjob_session" + (&url.URL{Host: r.Host}).Port(), Value: hex.EncodeToString(mac.Sum(nil)),
		HttpOnly: true, SameSite: http.SameSiteLaxMode,
	}
}

// isHTTPS reports whether the browser sent r over TLS, to the console or to a proxy. A client that forges the
// headers restricts only its own cookie.
func (c *Console) isHTTPS(r *http.Request) bool {
	// Each proxy appends its element, so the first describes the browser's connection.
	getFirstElement := func(header string) string {
		element, _, _ := strings.Cut(r.Header.Get(header), ",")
		return strings.ToLower(strings.TrimSpace(strings.ReplaceAll(element, `"`, "")))
	}
	return r.TLS != nil || getFirstElement("X-Forwarded-Proto") == "https" || strings.Contains(getFirstElement("Forwarded"), "proto=https") ||
		strings.HasPrefix(c.config.URL+"/", "https://"+r.Host+"/")
}

// redirectWithoutToken removes the token from the address bar. The Location is relative, because a
// proxy or http.StripPrefix may have changed the path.
func redirectWithoutToken(w http.ResponseWriter, r *http.Request) {
	query := r.URL.Query()
	query.Del(tokenParameter)
	requestPath, _, _ := strings.Cut(r.RequestURI, "?")
	_, lastSegment := path.Split(requestPath)
	w.Header().Set("Location", strings.TrimSuffix("./"+lastSegment+"?"+query.Encode(), "?"))
	w.WriteHeader(http.StatusSeeOther)
}

func getAuthorizationToken(r *http.Request) string {
	if scheme, token, _ := strings.Cut(r.Header.Get("Authorization"), " "); strings.EqualFold(scheme, "Bearer") {
		return token
	}
	_, password, _ := r.BasicAuth()
	return password
}

// equalSecrets takes a time that depends on neither the content nor the length of expected.
func equalSecrets(given, expected string) bool {
	givenDigest, expectedDigest := sha256.Sum256([]byte(strings.TrimSpace(given))), sha256.Sum256([]byte(expected))
	return hmac.Equal(givenDigest[:], expectedDigest[:])
}

// isLoopbackRequest also checks Host, since a web page can point its own name at 127.0.0.1.
func isLoopbackRequest(r *http.Request) bool {
	local, _ := r.Context().Value(http.LocalAddrContextKey).(*net.TCPAddr)
	name := (&url.URL{Host: r.Host}).Hostname()
	return local != nil && local.IP.IsLoopback() && (strings.EqualFold(strings.TrimSuffix(name, "."), "localhost") || net.ParseIP(name).IsLoopback())
}
