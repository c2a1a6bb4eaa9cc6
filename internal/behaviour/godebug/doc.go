// Package godebug tests a setting that applies to a whole program, and so needs a test binary of its own.
package godebug
