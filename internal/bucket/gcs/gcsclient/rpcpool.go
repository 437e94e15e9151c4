package gcsclient

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"

	"google.golang.org/api/option"
	gtransport "google.golang.org/api/transport/grpc"
	"google.golang.org/grpc"
)

const (
	// busyCalls is short of the 100 that a connection carries, since callers choose one just before they are counted.
	busyCalls = 80
	// maxPoolConns bounds a pool that Options.MaxConns does not.
	maxPoolConns = 256
)

// connPool is a gtransport.ConnPool that adds a connection when all are busy. gRPC would
// otherwise queue the further calls, where they would pass for stalled ones.
type connPool struct {
	ctx     context.Context
	options []option.ClientOption
	onEnd   func(call context.Context, err error)
	// Calls are spread over the first least connections. The others take only the overflow, so that gRPC can close them when idle.
	least, most int
	turn        atomic.Uint32
	conns       atomic.Pointer[[]*countedConn]
	growing     sync.Mutex
}

type countedConn struct {
	gtransport.ConnPool // of one connection
	calls               atomic.Int32
}

func dialPool(ctx context.Context, o Options, options []option.ClientOption, onEnd func(context.Context, error)) (*connPool, error) {
	p := &connPool{ctx: ctx, options: options, onEnd: onEnd, least: max(o.GRPCConns, 1), most: maxPoolConns}
	if o.MaxConns > 0 {
		p.most = min(p.most, o.MaxConns)
	}
	p.conns.Store(new([]*countedConn))
	for range p.least {
		_, err := p.add()
		if err != nil {
			return nil, errors.Join(err, p.Close())
		}
	}
	return p, nil
}

// add requires p.growing, once the pool is shared.
func (p *connPool) add() (*countedConn, error) {
	conn, err := gtransport.DialPool(p.ctx, p.options...)
	if err != nil {
		return nil, err
	}
	c := &countedConn{ConnPool: conn}
	p.conns.Store(new(append(slices.Clip(*p.conns.Load()), c)))
	return c, nil
}

// choose returns the least used connection if all are busy.
func (p *connPool) choose() (chosen *countedConn, busy bool) {
	conns, turn := *p.conns.Load(), int(p.turn.Add(1)%uint32(p.least))
	for i, c := range conns {
		if i < p.least {
			c = conns[(turn+i)%p.least]
		}
		if c.calls.Load() < busyCalls {
			return c, false
		}
		if chosen == nil || c.calls.Load() < chosen.calls.Load() {
			chosen = c
		}
	}
	return chosen, true
}

// next returns the connection for a new call, which it adds if needed.
func (p *connPool) next() *countedConn {
	chosen, busy := p.choose()
	if !busy {
		return chosen
	}
	p.growing.Lock()
	defer p.growing.Unlock()
	chosen, busy = p.choose()
	if !busy || p.Num() >= p.most || p.ctx.Err() != nil {
		return chosen
	}
	added, err := p.add()
	if err != nil { // the call can still wait for its turn
		return chosen
	}
	return added
}

func (p *connPool) Conn() *grpc.ClientConn { return p.next().Conn() }

func (p *connPool) Num() int { return len(*p.conns.Load()) }

// Close follows the end of the pool's context.
func (p *connPool) Close() (err error) {
	p.growing.Lock()
	defer p.growing.Unlock()
	for _, c := range *p.conns.Load() {
		err = errors.Join(err, c.Close())
	}
	return err
}

// begin counts a call on a connection until end is called. Later calls of end do nothing.
func (p *connPool) begin(ctx context.Context) (c *countedConn, end func(error)) {
	c = p.next()
	c.calls.Add(1)
	var once sync.Once
	return c, func(err error) {
		once.Do(func() {
			c.calls.Add(-1)
			p.onEnd(ctx, err)
		})
	}
}

func (p *connPool) Invoke(ctx context.Context, method string, request, reply any, opts ...grpc.CallOption) error {
	c, end := p.begin(ctx)
	err := c.Invoke(ctx, method, request, reply, opts...)
	end(err)
	return err
}

func (p *connPool) NewStream(ctx context.Context, desc *grpc.StreamDesc, method string, opts ...grpc.CallOption) (grpc.ClientStream, error) {
	c, end := p.begin(ctx)
	stream, err := c.NewStream(ctx, desc, method, append(slices.Clip(opts), grpc.OnFinish(end))...)
	if err != nil { // The call may have failed before gRPC saw the option.
		end(err)
	}
	return stream, err
}
