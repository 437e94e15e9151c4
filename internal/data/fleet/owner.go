package fleet

import (
	"fmt"
	"os"
	"os/user"
	"strconv"
	"syscall"
)

// UseOwnerOfDir has the workers run as the owner of c.Dir, or as root if it does not exist yet. Only
// root can choose. Left to itself, nginx would choose a user who may be unable to reach the directory.
func (c *NodeConfig) UseOwnerOfDir() error {
	if os.Geteuid() != 0 {
		return nil
	}
	var stat syscall.Stat_t
	_ = syscall.Stat(c.Dir, &stat)
	owner, err := user.LookupId(strconv.Itoa(int(stat.Uid)))
	if err != nil {
		return fmt.Errorf("nginx needs a name for the owner of %s: %w", c.Dir, err)
	}
	group, err := user.LookupGroupId(owner.Gid)
	if err != nil {
		return fmt.Errorf("nginx needs a name for the group of %s: %w", owner.Username, err)
	}
	c.User, c.Group = owner.Username, group.Name
	return nil
}
