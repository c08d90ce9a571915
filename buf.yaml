version: v2
modules:
  - path: proto
lint:
  use:
    - STANDARD
breaking:
  use:
    - FILE
  except:  # The released contract set none of these. They name generated code, not the wire.
    - FILE_SAME_CSHARP_NAMESPACE
    - FILE_SAME_GO_PACKAGE
    - FILE_SAME_JAVA_MULTIPLE_FILES
    - FILE_SAME_JAVA_OUTER_CLASSNAME
    - FILE_SAME_JAVA_PACKAGE
