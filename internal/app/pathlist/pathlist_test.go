package pathlist

import (
	"slices"
	"strings"
	"testing"
	"testing/iotest"
)

func TestListsAsPeopleSaveThem(t *testing.T) {
	for _, text := range []string{
		"/a/b c\n/d\n", "/a/b c\n/d", "/a/b c\r\n/d\r\n", "/a/b c\r/d\r", "/a/b c\r\r/d", "\ufeff/a/b c\n\n \t\n/d\n\n", "  /a/b c\n\t/d\n", "\"/a/b c\" \n'/d'\n",
		"\xff\xfe/\x00a\x00/\x00b\x00 \x00c\x00\r\x00\n\x00/\x00d\x00",
	} {
		got, err := Read("list", iotest.OneByteReader(strings.NewReader(text)))
		if err != nil || !slices.Equal(got, []string{"/a/b c", "/d"}) {
			t.Errorf("%q gave %q, %v", text, got, err)
		}
	}
}

func TestSpacesThatMayBelongToANameStayUntilTrimmed(t *testing.T) {
	got, err := Read("list", strings.NewReader(" d/f \t\n"))
	if err != nil || got[0] != " d/f \t" || Trim(got[0]) != "d/f" {
		t.Errorf("got %q, %v", got, err)
	}
}

func TestBadListsAreNamed(t *testing.T) {
	for text, want := range map[string]string{"\r\n \n": "list names no path", "a\r\nb\r" + strings.Repeat("c", 1<<17): "list: line 3 is longer"} {
		if _, err := Read("list", strings.NewReader(text)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
