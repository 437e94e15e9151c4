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
	ctx       context.Context
	options   []option.ClientOption
	onFailure func(call context.Context, err error)
	// Calls are spread over the first least connections. The others take only the overflow, so that gRPC can close them when idle.
	least, most int
	turn        atomic.Uint32
	conns       atomic.Pointer[[]*countedConn]
	growing     sync.Mutex
}

// countedConn is one connection. It counts by interceptors, which also see the calls that a library makes on it directly.
type countedConn struct {
	gtransport.ConnPool
	onFailure func(call context.Context, err error)
	calls     atomic.Int32
}

func dialPool(ctx context.Context, o Options, options []option.ClientOption, onFailure func(context.Context, error)) (*connPool, error) {
	p := &connPool{ctx: ctx, options: options, onFailure: onFailure, least: max(o.GRPCConns, 1), most: maxPoolConns}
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
func (p *connPool) add() (_ *countedConn, err error) {
	c := &countedConn{onFailure: p.onFailure}
	counting := []option.ClientOption{
		option.WithGRPCDialOption(grpc.WithChainUnaryInterceptor(c.unary)), option.WithGRPCDialOption(grpc.WithChainStreamInterceptor(c.stream)),
	}
	c.ConnPool, err = gtransport.DialPool(p.ctx, slices.Concat(counting, p.options)...)
	if err != nil {
		return nil, err
	}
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

func (p *connPool) Conn() *grpc.ClientConn {
	chosen, busy := p.choose()
	if !busy {
		return chosen.Conn()
	}
	p.growing.Lock()
	defer p.growing.Unlock()
	chosen, busy = p.choose()
	if !busy || p.Num() >= p.most || p.ctx.Err() != nil {
		return chosen.Conn()
	}
	added, err := p.add()
	if err != nil { // the call can still wait for its turn
		return chosen.Conn()
	}
	return added.Conn()
}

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

func (p *connPool) Invoke(ctx context.Context, method string, request, reply any, opts ...grpc.CallOption) error {
	return p.Conn().Invoke(ctx, method, request, reply, opts...)
}

func (p *connPool) NewStream(ctx context.Context, desc *grpc.StreamDesc, method string, opts ...grpc.CallOption) (grpc.ClientStream, error) {
	return p.Conn().NewStream(ctx, desc, method, opts...)
}

func (c *countedConn) finish(ctx context.Context, err error) {
	c.calls.Add(-1)
	if err != nil {
		c.onFailure(ctx, err)
	}
}

func (c *countedConn) unary(ctx context.Context, method string, request, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	c.calls.Add(1)
	err := invoke(ctx, method, request, reply, conn, opts...)
	c.finish(ctx, err)
	return err
}

func (c *countedConn) stream(ctx context.Context, desc *grpc.StreamDesc, conn *grpc.ClientConn, method string, open grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
	c.calls.Add(1)
	var once sync.Once // a stream that fails to open may or may not have got as far as gRPC
	finish := func(err error) { once.Do(func() { c.finish(ctx, err) }) }
	stream, err := open(ctx, desc, conn, method, append(slices.Clip(opts), grpc.OnFinish(finish))...)
	if err != nil {
		finish(err)
	}
	return stream, err
}
