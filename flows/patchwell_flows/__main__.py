from patchwell_flows.cli import main

main()
