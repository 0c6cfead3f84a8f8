package network

import (
	"encoding/binary"
	"fmt"
	"math/bits"
	"net"
	"net/netip"
	"os"
	"strings"
)

// ParseRanges reads CIDRs and single addresses. It leaves out empty entries, and
// IPv6 ones, which no guest can reach.
func ParseRanges(texts []string) ([]netip.Prefix, error) {
	var ranges []netip.Prefix
	for _, text := range texts {
		if text = strings.TrimSpace(text); text == "" {
			continue
		}
		prefix, err := netip.ParsePrefix(text)
		if addr, errAddr := netip.ParseAddr(text); errAddr == nil {
			prefix = netip.PrefixFrom(addr, addr.BitLen())
		} else if err != nil {
			return nil, fmt.Errorf("%.80q is not a range of addresses: give a CIDR such as 203.0.113.0/24, or one address", text)
		}
		if prefix.Addr().Is4() {
			ranges = append(ranges, prefix.Masked())
		}
	}
	return ranges, nil
}

const (
	// widestServiceRange is the limit that kube-apiserver long put on its service range.
	widestServiceRange = 12
	// usualPodRange is the size of most installers' default pod range.
	usualPodRange = 16
)

// ClusterRanges estimates the service and pod ranges of the Kubernetes cluster
// that this process runs in, from what every pod can see. Outside a pod it
// returns none.
func ClusterRanges() ([]netip.Prefix, error) {
	apiService := os.Getenv("KUBERNETES_SERVICE_HOST")
	if apiService == "" {
		return nil, nil
	}
	addresses, err := net.InterfaceAddrs()
	if err != nil {
		return nil, fmt.Errorf("list the pod's addresses: %w", err)
	}
	var own []netip.Prefix
	for _, address := range addresses {
		if prefix, err := netip.ParsePrefix(address.String()); err == nil {
			own = append(own, prefix)
		}
	}
	return estimateClusterRanges(apiService, own), nil
}

// estimateClusterRanges takes the host of the service "kubernetes", and the
// addresses of the pod's interfaces.
func estimateClusterRanges(apiService string, own []netip.Prefix) []netip.Prefix {
	var ranges []netip.Prefix
	// That service has the first address of the service range. The range's size
	// is unknown, so take the largest that can start there.
	if addr, err := netip.ParseAddr(apiService); err == nil && addr.Is4() && addr.Prev().IsValid() {
		start := addr.Prev().As4()
		hostBits := bits.TrailingZeros32(binary.BigEndian.Uint32(start[:]))
		ranges = append(ranges, netip.PrefixFrom(addr, max(widestServiceRange, 32-hostBits)).Masked())
	}
	for _, prefix := range own {
		if addr := prefix.Addr(); addr.Is4() && !addr.IsLoopback() {
			ranges = append(ranges, netip.PrefixFrom(addr, min(prefix.Bits(), usualPodRange)).Masked())
		}
	}
	return ranges
}
