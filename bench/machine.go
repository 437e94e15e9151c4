package main

import (
	"fmt"
	"os"
	"regexp"
	"runtime"
	"syscall"

	"golang.org/x/sys/unix"
)

var processorName = regexp.MustCompile(`(?m)^model name\s*: (.*)$`)

// describeMachine returns a phrase that names the hardware and the kernel.
func describeMachine() string {
	processor := runtime.GOARCH
	info, _ := os.ReadFile("/proc/cpuinfo")
	if match := processorName.FindSubmatch(info); match != nil {
		processor = string(match[1])
	}
	var system unix.Utsname
	_ = unix.Uname(&system)
	return fmt.Sprintf("%d cores (%s), %.0f GiB of memory and Linux %s",
		runtime.NumCPU(), processor, float64(totalMemory())/(1<<30), unix.ByteSliceToString(system.Release[:]))
}

func totalMemory() int64 {
	var info unix.Sysinfo_t
	_ = unix.Sysinfo(&info)
	return int64(info.Totalram) * int64(info.Unit)
}

// touchMemory touches and frees the memory that a cold step will fill. In a virtual machine, the first use of
// pages that have long been free takes seconds per GiB, which would slow down whichever program runs first.
func touchMemory(bytes int) {
	memory, err := syscall.Mmap(-1, 0, bytes, syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_ANON|syscall.MAP_PRIVATE|syscall.MAP_POPULATE)
	if err == nil {
		_ = syscall.Munmap(memory)
	}
}
