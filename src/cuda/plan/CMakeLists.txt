target_sources(scalemm_objects PRIVATE forcing.c operand_facts.c planner.c prepass.c epilogue.c schedule.c)
