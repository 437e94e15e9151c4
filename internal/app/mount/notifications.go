package mount

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/cistern-fs/cistern/internal/app/config"
	"github.com/cistern-fs/cistern/internal/app/control"
	"github.com/cistern-fs/cistern/internal/bucket/gcs/gcsclient"
	"github.com/cistern-fs/cistern/internal/fs/namespace"
	"github.com/cistern-fs/cistern/internal/meta/events"
)

// subscribe comes before anything is cached, since a subscription holds only what follows it.
func (m *Mount) subscribe(ctx context.Context) error {
	source := m.cfg.Notifications.Name
	if source == "" {
		return nil
	}
	dial, onRefusal, err := m.pubSub(ctx)
	if err != nil {
		return fmt.Errorf("cannot use --notifications: %w", err)
	}
	m.index.LimitTTL(m.cfg.Notifications.FallbackTTL)
	m.listener = events.Listen(ctx, events.Options{
		Name: source, Bucket: m.bucket, Prefix: m.root, Dial: dial, OnUnauthenticated: onRefusal, Log: m.opts.Log, OnState: m.followNotifications,
		OnEvent: func(e events.Event) { m.ns.Expire(namespace.OutsideChange(e)) },
	})
	m.onClose(m.listener.Close)
	if m.inherited() != nil { // callers are waiting
		return nil
	}
	return m.listener.AwaitStart(ctx)
}

func (m *Mount) pubSub(ctx context.Context) (dial events.Dialer, onUnauthenticated func(), err error) {
	auth := &m.cfg.Auth
	if address := os.Getenv(events.EmulatorVariable); address != "" {
		return events.Emulator(address), nil, nil
	}
	if auth.Anonymous {
		return nil, nil, errors.New("a subscription needs credentials; remove --anonymous-access, or set " + events.EmulatorVariable)
	}
	service, err := gcsclient.NewSibling(ctx, gcsclient.Options{KeyFile: auth.KeyFile, TokenURL: auth.TokenURL, ReuseToken: auth.ReuseToken}, "pubsub", events.Scope)
	if err != nil {
		return nil, nil, err
	}
	return events.Service(service.Address, service.Authorization), service.Refused, nil
}

// followNotifications drops all metadata at either change. At a loss, the kernel holds some for too
// long. At a return, messages may have been missed, so nothing from before may get the full TTL.
func (m *Mount) followNotifications(live bool) {
	if live {
		m.ns.ExpireAll()
		m.index.LimitTTL(config.Forever)
		return
	}
	m.index.LimitTTL(m.cfg.Notifications.FallbackTTL)
	m.ns.ExpireAll()
}

// forgetInherited drops what the kernel has cached for the last server, whose subscription got the messages since.
func (m *Mount) forgetInherited(context.Context) error {
	if m.listener != nil && m.inherited() != nil {
		m.ns.ExpireAll()
	}
	return nil
}

func (m *Mount) notificationStatus() *control.NotificationStatus {
	if m.listener == nil {
		return nil
	}
	stats := m.listener.Stats()
	return &control.NotificationStatus{
		Subscription: stats.Subscription, Live: stats.Err == nil, Error: errorText(stats.Err), Messages: stats.Messages, Malformed: stats.Malformed,
		FallbackTTLSeconds: m.cfg.Notifications.FallbackTTL.Seconds(),
	}
}

func errorText(err error) string {
	if err == nil {
		return ""
	}
	return err.Error()
}
