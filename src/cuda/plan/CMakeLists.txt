target_sources(scalemm_objects PRIVATE epilogue.c forcing.c operand_facts.c planner.c postpass.c prepass.c schedule.c)
