// Package standard tests what is particular to Transport.Standard. The other
// behaviour tests run through it too: see testkit.ViaStandard.
package standard
