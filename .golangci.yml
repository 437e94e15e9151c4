version: "2"

run:
  build-tags: [frameworks, disable_grpc_modules]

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
      ignore-rules: [finalize, finalized, finalizes, finalizing, finalization] # Cloud Storage's term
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
    # One rule for each group of docs/architecture.md lists what its files may import. None allows testing/, so that cannot reach a binary.
    depguard:
      rules:
        app:
          list-mode: lax
          files: ["**/internal/app/**", "!$test"]
          deny: &project [{pkg: github.com/cistern-fs/cistern/internal, desc: imports point down the layers}]
          allow:
            - github.com/cistern-fs/cistern/internal/app/
            - github.com/cistern-fs/cistern/internal/bucket
            - github.com/cistern-fs/cistern/internal/data/
            - github.com/cistern-fs/cistern/internal/fs/
            - github.com/cistern-fs/cistern/internal/kernel/
            - github.com/cistern-fs/cistern/internal/meta/
            - github.com/cistern-fs/cistern/internal/observe/
            - github.com/cistern-fs/cistern/internal/sim/
        cmd:
          list-mode: lax
          files: ["**/cmd/**", "!$test"]
          deny: *project
          allow:
            - github.com/cistern-fs/cistern/internal/app/
            - github.com/cistern-fs/cistern/internal/csi
        csi:
          list-mode: lax
          files: ["**/internal/csi/**", "!$test"]
          deny: *project
          allow:
            - github.com/cistern-fs/cistern/internal/app/config
            - github.com/cistern-fs/cistern/internal/app/control
            - github.com/cistern-fs/cistern/internal/app/version
            - github.com/cistern-fs/cistern/internal/bucket$
            - github.com/cistern-fs/cistern/internal/csi/
            - github.com/cistern-fs/cistern/internal/data/rescue
            - github.com/cistern-fs/cistern/internal/fs/writeback
            - github.com/cistern-fs/cistern/internal/kernel/mounttable
            - github.com/cistern-fs/cistern/internal/observe/
        kernel:
          list-mode: lax
          files: ["**/internal/kernel/**", "!$test"]
          deny: *project
          allow:
            - github.com/cistern-fs/cistern/internal/bucket$
            - github.com/cistern-fs/cistern/internal/bucket/checksum
            - github.com/cistern-fs/cistern/internal/bucket/format
            - github.com/cistern-fs/cistern/internal/data/
            - github.com/cistern-fs/cistern/internal/fs/
            - github.com/cistern-fs/cistern/internal/kernel/
            - github.com/cistern-fs/cistern/internal/meta/
            - github.com/cistern-fs/cistern/internal/observe/
        fs:
          list-mode: lax
          files: ["**/internal/fs/**", "!$test"]
          deny: *project
          allow:
            - github.com/cistern-fs/cistern/internal/bucket$
            - github.com/cistern-fs/cistern/internal/bucket/checksum
            - github.com/cistern-fs/cistern/internal/bucket/format
            - github.com/cistern-fs/cistern/internal/bucket/streams
            - github.com/cistern-fs/cistern/internal/data/
            - github.com/cistern-fs/cistern/internal/fs/
            - github.com/cistern-fs/cistern/internal/meta/
        data:
          list-mode: lax
          files: ["**/internal/data/**", "!$test"]
          deny: *project
          allow:
            - github.com/cistern-fs/cistern/internal/bucket$
            - github.com/cistern-fs/cistern/internal/bucket/checksum
            - github.com/cistern-fs/cistern/internal/bucket/format
            - github.com/cistern-fs/cistern/internal/bucket/endpoint
            - github.com/cistern-fs/cistern/internal/data/
            - github.com/cistern-fs/cistern/internal/bucket/streams
            - github.com/cistern-fs/cistern/internal/meta/index
            - github.com/cistern-fs/cistern/internal/observe/
        meta:
          list-mode: lax
          files: ["**/internal/meta/**", "!$test"]
          deny: *project
          allow:
            - github.com/cistern-fs/cistern/internal/bucket$
            - github.com/cistern-fs/cistern/internal/bucket/checksum
            - github.com/cistern-fs/cistern/internal/bucket/format
            - github.com/cistern-fs/cistern/internal/meta/
        bucket:
          list-mode: lax
          files: ["**/internal/bucket/**", "!$test"]
          deny: *project
          allow:
            - github.com/cistern-fs/cistern/internal/bucket
            - github.com/cistern-fs/cistern/internal/observe/
        observe:
          list-mode: lax
          files: ["**/internal/observe/**", "!$test"]
          deny: *project
          allow:
            - github.com/cistern-fs/cistern/internal/bucket/endpoint
            - github.com/cistern-fs/cistern/internal/observe/
        sim:
          list-mode: lax
          files: ["**/internal/sim/**", "!$test"]
          deny: *project
          allow:
            - github.com/cistern-fs/cistern/internal/bucket/checksum
            - github.com/cistern-fs/cistern/internal/bucket/gcs/storageproto
            - github.com/cistern-fs/cistern/internal/data/fleet
        fuse-library:
          files: ["!**/internal/kernel/fusefs/**"]
          deny: [{pkg: github.com/hanwen/go-fuse, desc: only fusefs knows FUSE}]
        google-libraries:
          files: ["!**/internal/bucket/gcs/**", "!**/internal/sim/gcssim/**", "!**/internal/observe/telemetry/**", "!**/internal/meta/events/**", "!$test"]
          deny:
            - {pkg: cloud.google.com/go, desc: only the clients and the simulator know Google's libraries}
            - {pkg: google.golang.org/api, desc: only the clients and the simulator know Google's libraries}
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
