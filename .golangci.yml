version: "2"

linters:
  default: standard
  enable:
    - bodyclose
    - depguard
    - errorlint
    - exhaustive
    - gocritic
    - misspell
    - nolintlint
    - revive
    - unconvert
    - unparam
    - usestdlibvars
  settings:
    exhaustive:
      default-signifies-exhaustive: true
    misspell:
      locale: UK
      mode: restricted
      ignore-rules: [finalize, finalized, finalizes, finalization] # Cloud Storage's term
    revive:
      rules:
        - name: context-as-argument
        - name: error-return
        - name: error-strings
        - name: exported
        - name: file-length-limit
          arguments: [{max: 500}]
        - name: indent-error-flow
        - name: package-comments
        - name: receiver-naming
        - name: var-naming
    # The layers of docs/architecture.md. Each rule lists the project's packages that its files may import.
    depguard:
      rules:
        fuse:
          files: ["!**/internal/kernel/fusefs/**"]
          deny: [{pkg: github.com/hanwen/go-fuse, desc: only fusefs knows FUSE}]
        storage-client:
          files: ["!**/internal/bucket/gcs/**", "!**/internal/bucket/gcs/storageproto/**", "!**/internal/sim/gcssim/**", "!**/internal/observe/telemetry/**", "!**/internal/meta/events/**", "!$test"]
          deny:
            - {pkg: cloud.google.com/go, desc: only the clients and the test server know Google's libraries}
            - {pkg: google.golang.org/api, desc: only the clients and the test server know Google's libraries}
        leaves:
          list-mode: lax
          files:
            - "**/internal/bucket/checksum/**"
            - "**/internal/app/config/**"
            - "**/internal/data/filetype/**"
            - "**/internal/fs/journal/**"
            - "**/internal/observe/logging/**"
            - "**/internal/observe/metrics/**"
            - "**/internal/kernel/mounttable/**"
            - "**/internal/app/pathlist/**"
            - "**/internal/data/privatedir/**"
            - "**/internal/bucket/gcs/storageproto/**"
            - "**/internal/observe/telemetry/**"
            - "**/internal/app/version/**"
            - "**/internal/observe/waits/**"
            - "!$test"
          deny: &project [{pkg: github.com/cistern-fs/cistern/internal, desc: imports point down the layers}]
          allow: [github.com/cistern-fs/cistern/internal/observe/logging] # for its escaping of names
        bucket:
          list-mode: lax
          files:
            - "**/internal/bucket/**"
            - "!$test"
          deny: *project
          allow:
            - github.com/cistern-fs/cistern/internal/bucket$
            - github.com/cistern-fs/cistern/internal/observe/metrics
            - github.com/cistern-fs/cistern/internal/bucket/gcs/storageproto
        gcssim:
          list-mode: lax
          files:
            - "**/internal/sim/gcssim/**"
            - "!$test"
          deny: *project
          allow:
            - github.com/cistern-fs/cistern/internal/bucket/gcs/storageproto
        on-bucket:
          list-mode: lax
          files:
            - "**/internal/meta/events/**"
            - "**/internal/data/fleet/**"
            - "**/internal/meta/pager/**"
            - "**/internal/data/rights/**"
            - "!$test"
          deny: *project
          allow:
            - github.com/cistern-fs/cistern/internal/bucket$
        snapshot:
          list-mode: lax
          files:
            - "**/internal/meta/snapshot/**"
            - "!$test"
          deny: *project
          allow:
            - github.com/cistern-fs/cistern/internal/bucket$
            - github.com/cistern-fs/cistern/internal/bucket/checksum
            - github.com/cistern-fs/cistern/internal/bucket/format
            - github.com/cistern-fs/cistern/internal/meta/pager
        rescue:
          list-mode: lax
          files:
            - "**/internal/data/rescue/**"
            - "!$test"
          deny: *project
          allow:
            - github.com/cistern-fs/cistern/internal/data/privatedir
        format:
          list-mode: lax
          files:
            - "**/internal/bucket/format/**"
            - "!$test"
          deny: *project
          allow:
            - github.com/cistern-fs/cistern/internal/bucket$
            - github.com/cistern-fs/cistern/internal/bucket/checksum
        diskcache:
          list-mode: lax
          files:
            - "**/internal/data/diskcache/**"
            - "!$test"
          deny: *project
          allow:
            - github.com/cistern-fs/cistern/internal/bucket/checksum
            - github.com/cistern-fs/cistern/internal/data/privatedir
        index:
          list-mode: lax
          files:
            - "**/internal/meta/index/**"
            - "!$test"
          deny: *project
          allow:
            - github.com/cistern-fs/cistern/internal/bucket$
            - github.com/cistern-fs/cistern/internal/bucket/format
            - github.com/cistern-fs/cistern/internal/meta/pager
        content:
          list-mode: lax
          files:
            - "**/internal/data/content/**"
            - "!$test"
          deny: *project
          allow:
            - github.com/cistern-fs/cistern/internal/bucket$
            - github.com/cistern-fs/cistern/internal/bucket/checksum
            - github.com/cistern-fs/cistern/internal/data/diskcache
            - github.com/cistern-fs/cistern/internal/observe/metrics
            - github.com/cistern-fs/cistern/internal/data/rights
        upload:
          list-mode: lax
          files:
            - "**/internal/data/upload/**"
            - "!$test"
          deny: *project
          allow:
            - github.com/cistern-fs/cistern/internal/bucket$
            - github.com/cistern-fs/cistern/internal/bucket/checksum
            - github.com/cistern-fs/cistern/internal/bucket/format
            - github.com/cistern-fs/cistern/internal/data/privatedir
            - github.com/cistern-fs/cistern/internal/data/rescue
        prefetch:
          list-mode: lax
          files:
            - "**/internal/data/prefetch/**"
            - "!$test"
          deny: *project
          allow:
            - github.com/cistern-fs/cistern/internal/bucket$
            - github.com/cistern-fs/cistern/internal/data/content
            - github.com/cistern-fs/cistern/internal/bucket/format
            - github.com/cistern-fs/cistern/internal/meta/index
        namespace:
          list-mode: lax
          files:
            - "**/internal/fs/namespace/**"
            - "!$test"
          deny: *project
          allow:
            - github.com/cistern-fs/cistern/internal/bucket$
            - github.com/cistern-fs/cistern/internal/bucket/checksum
            - github.com/cistern-fs/cistern/internal/data/content
            - github.com/cistern-fs/cistern/internal/bucket/format
            - github.com/cistern-fs/cistern/internal/meta/index
            - github.com/cistern-fs/cistern/internal/fs/journal
            - github.com/cistern-fs/cistern/internal/fs/namespace/
            - github.com/cistern-fs/cistern/internal/data/prefetch
            - github.com/cistern-fs/cistern/internal/data/rights
            - github.com/cistern-fs/cistern/internal/data/upload
        control:
          list-mode: lax
          files:
            - "**/internal/app/control/**"
            - "!$test"
          deny: *project
          allow:
            - github.com/cistern-fs/cistern/internal/kernel/mounttable
        fusefs:
          list-mode: lax
          files:
            - "**/internal/kernel/fusefs/**"
            - "!$test"
          deny: *project
          allow:
            - github.com/cistern-fs/cistern/internal/bucket$
            - github.com/cistern-fs/cistern/internal/app/config
            - github.com/cistern-fs/cistern/internal/data/content
            - github.com/cistern-fs/cistern/internal/data/diskcache
            - github.com/cistern-fs/cistern/internal/data/filetype
            - github.com/cistern-fs/cistern/internal/bucket/format
            - github.com/cistern-fs/cistern/internal/meta/index
            - github.com/cistern-fs/cistern/internal/observe/logging
            - github.com/cistern-fs/cistern/internal/observe/metrics
            - github.com/cistern-fs/cistern/internal/kernel/mounttable
            - github.com/cistern-fs/cistern/internal/fs/namespace
            - github.com/cistern-fs/cistern/internal/data/upload
            - github.com/cistern-fs/cistern/internal/observe/waits
        supervisor:
          list-mode: lax
          files:
            - "**/internal/kernel/supervisor/**"
            - "!$test"
          deny: *project
          allow:
            - github.com/cistern-fs/cistern/internal/app/config
            - github.com/cistern-fs/cistern/internal/kernel/fusefs
            - github.com/cistern-fs/cistern/internal/fs/journal
        csi:
          list-mode: lax
          files:
            - "**/internal/csi/**"
            - "!$test"
          deny: *project
          allow:
            - github.com/cistern-fs/cistern/internal/app/config
            - github.com/cistern-fs/cistern/internal/app/control
            - github.com/cistern-fs/cistern/internal/csi/
            - github.com/cistern-fs/cistern/internal/observe/logging
            - github.com/cistern-fs/cistern/internal/kernel/mounttable
            - github.com/cistern-fs/cistern/internal/data/rescue
            - github.com/cistern-fs/cistern/internal/app/version
        wiring:
          files: ["**/internal/app/mount/**", "**/internal/app/demo/**"]
          deny: [{pkg: github.com/cistern-fs/cistern/internal/app/cli, desc: commands are the top layer}]
  exclusions:
    presets: [std-error-handling]

formatters:
  enable: [gofmt, goimports]
  settings:
    goimports:
      local-prefixes: [github.com/cistern-fs/cistern]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
