import { activityInfo, ApplicationFailure } from '@temporalio/activity';
import { randomBytes } from 'node:crypto';
import { heartbeatTimeoutMs, withOverrides, type TaskTimeouts } from '../../core/deadlines';
import { InputError } from '../../core/errors';
import { hostQueue } from '../../core/names';
import type { TrialIdentity } from '../../core/outcome';
import type { Origin, TrialSpec } from '../../core/request';
import type { StepPlan } from '../../core/task-steps';
import { timeoutsUnder, underConfig } from '../agent/config';
import type { Host, Pool } from '../host';
import { assertRunnable, taskDirIn } from '../task/runnable';
import { loadTask, type Task } from '../task/task';
import { checkSelection } from '../tools/registry';

export interface Admission {
  trial: TrialIdentity;
  spec: TrialSpec;
  origin: Origin;
}

export interface Slot {
  host: string;
  /** Where the trial's other steps run. */
  queue: string;
  lease: string;
  attempt: number;
  heartbeat_timeout_ms: number;
  task: TaskTimeouts;
  plan?: StepPlan;
}

function runnableTask(host: Host, pool: Pool, { spec, origin }: Admission): Task {
  try {
    const task = loadTask((pool.batch ? origin.task_dir : undefined) ?? taskDirIn(host.tasksDir, spec.task));
    assertRunnable(task, spec, {
      sandbox: pool.sandbox,
      provider: host.provider(pool.sandbox),
      allowEnv: pool.allow_env,
    });
    checkSelection(spec, task.environment.mcpServers.length > 0 ? undefined : pool);
    return task;
  } catch (error) {
    throw error instanceof InputError ? ApplicationFailure.nonRetryable(error.message, 'task') : error;
  }
}

/** `closedBecause` says why the host admits nothing at present. A poll that was sent before it closed can still bring a trial. */
export function acquireSlot(
  host: Host,
  pool: Pool,
  admission: Admission,
  closedBecause: string | undefined,
): Slot {
  const { attempt, workflowExecution } = activityInfo();
  const backInLine = (why: string): ApplicationFailure =>
    ApplicationFailure.create({
      type: 'HostBusy',
      message: `Host ${host.id} ${why}`,
      nextRetryDelay: 10 + Math.round(90 * Math.random()),
      category: 'BENIGN',
    });
  if (closedBecause !== undefined) throw backInLine(closedBecause);

  const spec = underConfig(admission.spec, pool.agent_config);
  const task = runnableTask(host, pool, { ...admission, spec });
  const own = withOverrides(task.timeouts, admission.origin.task_timeouts);
  const timeouts = spec.agent.name === 'bash' ? timeoutsUnder(pool.agent_config, own) : own;
  const lease = host.leases.take({
    version: 1,
    trial: admission.trial,
    run_id: workflowExecution?.runId ?? '',
    attempt,
    temporal: host.temporal,
    spec,
    task_dir: task.dir,
    timeouts,
    pool,
    secret: randomBytes(16).toString('hex'),
  });
  if (!lease) throw backInLine('has no slot for this trial');
  return {
    host: host.id,
    queue: hostQueue(pool.task_queue, host.id),
    lease: lease.name,
    attempt,
    heartbeat_timeout_ms: heartbeatTimeoutMs(host.leases.capacity),
    task: lease.data.timeouts,
    plan: task.plan,
  };
}
