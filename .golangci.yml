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
          files: ["!**/internal/fusefs/**"]
          deny: [{pkg: github.com/hanwen/go-fuse, desc: only fusefs knows FUSE}]
        storage-client:
          files: ["!**/internal/bucket/gcs/**", "!**/internal/storageproto/**", "!**/internal/gcstest/**", "!**/internal/telemetry/**", "!**/internal/events/**", "!$test"]
          deny:
            - {pkg: cloud.google.com/go, desc: only the clients and the test server know Google's libraries}
            - {pkg: google.golang.org/api, desc: only the clients and the test server know Google's libraries}
        leaves:
          list-mode: lax
          files:
            - "**/internal/checksum/**"
            - "**/internal/config/**"
            - "**/internal/filetype/**"
            - "**/internal/journal/**"
            - "**/internal/logging/**"
            - "**/internal/metrics/**"
            - "**/internal/mounttable/**"
            - "**/internal/pathlist/**"
            - "**/internal/privatedir/**"
            - "**/internal/storageproto/**"
            - "**/internal/telemetry/**"
            - "**/internal/version/**"
            - "**/internal/waits/**"
            - "!$test"
          deny: &project [{pkg: github.com/cistern-fs/cistern/internal, desc: imports point down the layers}]
          allow: [github.com/cistern-fs/cistern/internal/logging] # for its escaping of names
        bucket:
          list-mode: lax
          files:
            - "**/internal/bucket/**"
            - "!$test"
          deny: *project
          allow:
            - github.com/cistern-fs/cistern/internal/bucket$
            - github.com/cistern-fs/cistern/internal/metrics
            - github.com/cistern-fs/cistern/internal/storageproto
        gcstest:
          list-mode: lax
          files:
            - "**/internal/gcstest/**"
            - "!$test"
          deny: *project
          allow:
            - github.com/cistern-fs/cistern/internal/storageproto
        on-bucket:
          list-mode: lax
          files:
            - "**/internal/events/**"
            - "**/internal/fleet/**"
            - "**/internal/pager/**"
            - "**/internal/rights/**"
            - "!$test"
          deny: *project
          allow:
            - github.com/cistern-fs/cistern/internal/bucket$
        snapshot:
          list-mode: lax
          files:
            - "**/internal/snapshot/**"
            - "!$test"
          deny: *project
          allow:
            - github.com/cistern-fs/cistern/internal/bucket$
            - github.com/cistern-fs/cistern/internal/checksum
            - github.com/cistern-fs/cistern/internal/format
            - github.com/cistern-fs/cistern/internal/pager
        rescue:
          list-mode: lax
          files:
            - "**/internal/rescue/**"
            - "!$test"
          deny: *project
          allow:
            - github.com/cistern-fs/cistern/internal/privatedir
        format:
          list-mode: lax
          files:
            - "**/internal/format/**"
            - "!$test"
          deny: *project
          allow:
            - github.com/cistern-fs/cistern/internal/bucket$
            - github.com/cistern-fs/cistern/internal/checksum
        diskcache:
          list-mode: lax
          files:
            - "**/internal/diskcache/**"
            - "!$test"
          deny: *project
          allow:
            - github.com/cistern-fs/cistern/internal/checksum
            - github.com/cistern-fs/cistern/internal/privatedir
        index:
          list-mode: lax
          files:
            - "**/internal/index/**"
            - "!$test"
          deny: *project
          allow:
            - github.com/cistern-fs/cistern/internal/bucket$
            - github.com/cistern-fs/cistern/internal/format
            - github.com/cistern-fs/cistern/internal/pager
        content:
          list-mode: lax
          files:
            - "**/internal/content/**"
            - "!$test"
          deny: *project
          allow:
            - github.com/cistern-fs/cistern/internal/bucket$
            - github.com/cistern-fs/cistern/internal/checksum
            - github.com/cistern-fs/cistern/internal/diskcache
            - github.com/cistern-fs/cistern/internal/metrics
            - github.com/cistern-fs/cistern/internal/rights
        upload:
          list-mode: lax
          files:
            - "**/internal/upload/**"
            - "!$test"
          deny: *project
          allow:
            - github.com/cistern-fs/cistern/internal/bucket$
            - github.com/cistern-fs/cistern/internal/checksum
            - github.com/cistern-fs/cistern/internal/format
            - github.com/cistern-fs/cistern/internal/privatedir
            - github.com/cistern-fs/cistern/internal/rescue
        prefetch:
          list-mode: lax
          files:
            - "**/internal/prefetch/**"
            - "!$test"
          deny: *project
          allow:
            - github.com/cistern-fs/cistern/internal/bucket$
            - github.com/cistern-fs/cistern/internal/content
            - github.com/cistern-fs/cistern/internal/format
            - github.com/cistern-fs/cistern/internal/index
        namespace:
          list-mode: lax
          files:
            - "**/internal/namespace/**"
            - "!$test"
          deny: *project
          allow:
            - github.com/cistern-fs/cistern/internal/bucket$
            - github.com/cistern-fs/cistern/internal/checksum
            - github.com/cistern-fs/cistern/internal/content
            - github.com/cistern-fs/cistern/internal/format
            - github.com/cistern-fs/cistern/internal/index
            - github.com/cistern-fs/cistern/internal/journal
            - github.com/cistern-fs/cistern/internal/namespace/
            - github.com/cistern-fs/cistern/internal/prefetch
            - github.com/cistern-fs/cistern/internal/rights
            - github.com/cistern-fs/cistern/internal/upload
        control:
          list-mode: lax
          files:
            - "**/internal/control/**"
            - "!$test"
          deny: *project
          allow:
            - github.com/cistern-fs/cistern/internal/mounttable
        fusefs:
          list-mode: lax
          files:
            - "**/internal/fusefs/**"
            - "!$test"
          deny: *project
          allow:
            - github.com/cistern-fs/cistern/internal/bucket$
            - github.com/cistern-fs/cistern/internal/config
            - github.com/cistern-fs/cistern/internal/content
            - github.com/cistern-fs/cistern/internal/diskcache
            - github.com/cistern-fs/cistern/internal/filetype
            - github.com/cistern-fs/cistern/internal/format
            - github.com/cistern-fs/cistern/internal/index
            - github.com/cistern-fs/cistern/internal/logging
            - github.com/cistern-fs/cistern/internal/metrics
            - github.com/cistern-fs/cistern/internal/mounttable
            - github.com/cistern-fs/cistern/internal/namespace
            - github.com/cistern-fs/cistern/internal/upload
            - github.com/cistern-fs/cistern/internal/waits
        supervisor:
          list-mode: lax
          files:
            - "**/internal/supervisor/**"
            - "!$test"
          deny: *project
          allow:
            - github.com/cistern-fs/cistern/internal/config
            - github.com/cistern-fs/cistern/internal/fusefs
            - github.com/cistern-fs/cistern/internal/journal
        csi:
          list-mode: lax
          files:
            - "**/internal/csi/**"
            - "!$test"
          deny: *project
          allow:
            - github.com/cistern-fs/cistern/internal/config
            - github.com/cistern-fs/cistern/internal/control
            - github.com/cistern-fs/cistern/internal/csi/
            - github.com/cistern-fs/cistern/internal/logging
            - github.com/cistern-fs/cistern/internal/mounttable
            - github.com/cistern-fs/cistern/internal/rescue
            - github.com/cistern-fs/cistern/internal/version
        wiring:
          files: ["**/internal/mount/**", "**/internal/demo/**"]
          deny: [{pkg: github.com/cistern-fs/cistern/internal/cli, desc: commands are the top layer}]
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
