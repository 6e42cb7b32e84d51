# Deployments for a work pool, in place of `patchwell serve`. See docs/reference/deployments.md.
#
#   prefect worker start --pool patchwell --type process --install-policy never
#   prefect deploy --all
name: patchwell

# Workers import the installed package, so there is no code to fetch. With no step at all, `prefect deploy` would
# store the folder that it ran in, which a worker on another machine lacks.
pull:
  - prefect.deployments.steps.set_working_directory:
      directory: .

deployments:
  - name: pool
    entrypoint: patchwell_flows.prepare.prepare_dataset
    work_pool:
      name: patchwell

  - name: pool
    entrypoint: patchwell_flows.verify.verify_dataset
    work_pool:
      name: patchwell

  # For a schedule, fill this in. Paths are absolute, as the worker sees them.
  #
  # - name: tomograms
  #   entrypoint: patchwell_flows.prepare.prepare_dataset
  #   work_pool:
  #     name: patchwell
  #   parameters:
  #     source: /data/raw
  #     output: /data/prepared/tomograms.zarr
  #     options: {patch: 96}
  #   schedules:
  #     - cron: "*/10 * * * *"
  #       timezone: Europe/Berlin
  #   concurrency_limit:
  #     limit: 1
  #     collision_strategy: CANCEL_NEW
