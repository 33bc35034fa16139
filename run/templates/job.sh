#!/bin/bash
# Runs one leg of an esmdriver run or training, and submits itself again until that is done.
# Edit it as you like: later jobs read it anew, and `esmdriver submit` keeps your edits. `scancel` ends the chain.
{% for option in options %}
#SBATCH {{ option }}
{% endfor %}
#SBATCH --open-mode=append
#SBATCH --dependency=singleton
#SBATCH --requeue

cd {{ directory }} || exit 1
# Load any modules here.

# A campaign, a sweep and a run that is being repeated have their restarts further down.
manifests() { find -L . -name '*.zarr' -prune -o -path '*/restart/[0-9]*/manifest.json' -print | sort; }
restarts() { manifests | cat - losses.json checkpoint.safetensors 2>/dev/null | cksum; }
fact() { scontrol --oneliner show job "$SLURM_JOB_ID" | grep -o " $1=[^ ]*" | head -n 1 | cut -d = -f 2; }
# Slurm would pass this job's count of requeues on to the next.
next_job() { env -u SLURM_RESTART_COUNT sbatch job.sh; }

# The run stops by itself, with a restart, before the allocation ends or when Slurm signals it. This script must outlive it.
trap : TERM USR1
before=$(restarts)
SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-1} srun --kill-on-bad-exit=0 --wait=120 {{ python }} -m esmdriver {{ command }} submitted.yaml
code=$?

if [ "$code" = 0 ]; then
  exit 0
elif [ "$(fact Restarts)" != "${SLURM_RESTART_COUNT:-0}" ]; then
  echo "Slurm has requeued this job."
elif [[ $(fact PreemptTime) == [0-9]* ]]; then
  echo "This job was pre-empted."
  next_job
elif [ "$(fact JobState)" != RUNNING ] && [ "$(fact Reason)" != TimeLimit ]; then
  echo "This job was cancelled, so no other follows it."
elif [ "$code" != 75 ] && [ "$(fact Reason)" != TimeLimit ]; then
  echo "The run failed, so no other job follows this one."
elif [ "$(restarts)" = "$before" ]; then
  echo "This job saved no new restart, so no other follows it. Give it more time."
else
  next_job && exit 0
fi
exit "$code"
