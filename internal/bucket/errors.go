package bucket

import "errors"

// Unless returns err, or nil if err is the harmless one.
func Unless(err, harmless error) error {
	if errors.Is(err, harmless) {
		return nil
	}
	return err
}
