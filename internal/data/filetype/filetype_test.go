package filetype

import "testing"

func TestOf(t *testing.T) {
	const (
		binary      = "\x01\x00\x02\x03"
		safetensors = "\x40\x00\x00\x00\x00\x00\x00\x00{\"weight\":"
		lmdb        = "\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x08\x00\x00\x00\x00\x00\xde\xc0\xef\xbe"
	)
	for _, c := range []struct {
		name, head string
		want       Type
	}{
		{"model-00001-of-00004.safetensors", binary, Weights},
		{"Llama.GGUF", "", Weights},
		{"consolidated.00.pth", "PK\x03\x04", Weights},
		{"pytorch_model-00001-of-00002.bin", "PK\x03\x04", Weights},
		{"3f5a9c0e", safetensors, Weights}, // a blob of a Hugging Face cache
		{"3f5a9c0e", "GGUF\x03\x00", Weights},
		{"train.bin", binary, Other},
		{"data.zip", "PK\x03\x04", Indexed},
		{"model.bin", "SQLite format 3\x00", Indexed},
		{"last.ckpt", "\x89HDF\r\n\x1a\n", Indexed},
		{"query.plan", "\x01\x02\x03\x04\x05\x06\x07\x08DUCK", Indexed},
		{"model.pt", lmdb, Indexed},
		{"train.engine", "step 1: loss 0.5\n", Log},
		{"metrics.jsonl", `{"loss": 0.5}`, Log},
		{"slurm-7.out", binary, Log},
		{"events.out.tfevents.1700000000.host", binary, Log},
	} {
		if got := Of(c.name, []byte(c.head)); got != c.want {
			t.Errorf("%s, which starts with %q, is of type %d, want %d", c.name, c.head, got, c.want)
		}
	}
}

func TestOnlyWhatIsOfUseInPartIsALog(t *testing.T) {
	for _, c := range []struct {
		name, head string
		slow, want bool
	}{
		{"train.log", "step 1\n", false, true},
		{"log", "step 1\n", false, true},
		{"STDOUT", "step 1\r", false, true},
		{"events.out.tfevents.1.host", "\x18\x00\x00\x00", false, true},
		{"results", "step 1\n", false, false},
		{"results", "step 1\n", true, true},
		{"train.log", "\x80\x02\x00pickle", true, false},
		{"model.pt", "step 1\n", true, false},
		{"checkpoint-5", "weights\n", true, false},
		{"config.json", "{\n", true, false},
	} {
		if got := IsLog(c.name, []byte(c.head), c.slow); got != c.want {
			t.Errorf("%+v gives %t", c, got)
		}
	}
}
