version: "2"
run:
  timeout: 15m
  build-tags: [faults]
linters:
  default: standard
  enable: [bodyclose, copyloopvar, errorlint, lll, misspell, nolintlint, revive, unconvert, usestdlibvars]
  settings:
    lll:
      line-length: 120
      tab-width: 4
    revive:
      rules:
        - name: context-as-argument
        - name: error-naming
        - name: error-return
        - name: error-strings
        - name: exported
          arguments: [disable-checks-on-methods]
        - name: indent-error-flow
        - name: package-comments
        - name: receiver-naming
        - name: var-naming
    nolintlint:
      require-explanation: true
      require-specific: true
  exclusions:
    presets: [std-error-handling]
    rules:
      # A struct tag can't be broken across lines.
      - {linters: [lll], path: ^cmd/, source: '`.*help:".*`$'}
formatters:
  enable: [gofmt]
