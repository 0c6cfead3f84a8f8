package e2b

import (
	"encoding/base64"
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/internal/hop"
	"github.com/forkd-go/forkd/internal/server"
)

// signer returns the access token that signed a request for /files.
func (h *Handler) signer(r *http.Request) (token string, err error) {
	if h.config.Ledger == nil && h.config.Shared == nil {
		return "", unsupported("a signed URL at this address")
	}
	query, operation, expiry := r.URL.Query(), "read", ""
	if r.Method == http.MethodPost {
		operation = "write"
	}
	if text := query.Get("signature_expiration"); text != "" {
		if unix, err := strconv.ParseInt(text, 10, 64); err != nil || len(text) > 20 || unix < time.Now().Unix() {
			return "", api.Errorf(api.CodeUnauthorized, "the URL's signature has expired")
		}
		expiry = ":" + text
	}
	user := query.Get("username")
	if strings.Contains(user, ":") { // the signed text could then be parted in two ways
		return "", invalid("the username of a signed URL can't have a colon")
	}
	given, _ := base64.RawStdEncoding.DecodeString(strings.TrimPrefix(query.Get("signature"), "v1_"))
	signature := hop.Signature{Before: fmt.Appendf(nil, "%s:%s:%s:", query.Get("path"), operation, user), After: expiry, Sum: given}
	if shared := h.config.Shared; shared != nil {
		token, err = shared.FindSigner(r.Context(), signature)
	} else {
		token, err = server.Signer(signature, h.config.Ledger.tokens())
	}
	if token == "" && err == nil {
		err = api.Errorf(api.CodeUnauthorized, "the URL's signature is wrong, or its sandbox has ended")
	}
	return token, err
}
