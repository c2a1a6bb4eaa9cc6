// Package program is the recipe for a whole program. It imports no SDK, so it
// is initialised before Kubernetes' apimachinery looks at http.DefaultTransport.
package program

import (
	"net/http"

	"github.com/sluice/sluice"
)

// Transport carries every request that goes through http.DefaultTransport.
var Transport = sluice.New()

func init() { http.DefaultTransport = Transport.Standard() }
