package fusefs

import (
	"encoding/binary"
	"slices"
	"testing"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/cistern-fs/cistern/internal/fs/notify"
)

// notices returns the codes of the notifications that have arrived since the last call.
func (k *kernel) notices() (codes []int32) {
	for buf := make([]byte, 4096); ; {
		size, _, err := unix.Recvfrom(k.socket, buf, unix.MSG_DONTWAIT)
		if err != nil {
			return codes
		}
		var head fuse.OutHeader
		_, err = binary.Decode(buf, binary.NativeEndian, &head)
		if err != nil || int(head.Length) != size {
			k.Fatalf("a notification of %d bytes starts with %+v: %v", size, head, err)
		}
		codes = append(codes, -head.Status)
	}
}

func TestResumeAsksForTheUnansweredRequests(t *testing.T) {
	withKernel(t, func(k *kernel) {
		if got := k.notices(); !slices.Equal(got, []int32{fuse.NOTIFY_RESEND}) {
			k.Errorf("the kernel got %v", got)
		}
	})
}

func TestEachNoticeIsOneMessageUnlessItWouldHarm(t *testing.T) {
	for _, c := range []struct {
		kind      notify.Kind
		canExpire bool
		want      []int32
	}{
		{notify.Attributes, true, []int32{fuse.NOTIFY_INVAL_INODE}},
		{notify.Content, true, []int32{fuse.NOTIFY_INVAL_INODE}},
		{notify.LastByte, true, []int32{fuse.NOTIFY_STORE_CACHE}},
		{notify.FileName, true, []int32{fuse.NOTIFY_INVAL_ENTRY}},
		{notify.FileName, false, []int32{fuse.NOTIFY_INVAL_ENTRY}},
		{notify.DirName, true, []int32{fuse.NOTIFY_INVAL_ENTRY}},
		{notify.DirName, false, nil},
	} {
		withKernel(t, func(k *kernel) {
			k.notices()
			k.fs.Notify(notify.Notice{Kind: c.kind, Node: root, Name: "f"})
			if got := k.notices(); !slices.Equal(got, c.want) {
				k.Errorf("%+v: the kernel got %v", c, got)
			}
		}, func(s *setup) {
			if !c.canExpire {
				s.offered &^= fuse.CAP_HAS_EXPIRE_ONLY
			}
		})
	}
}
