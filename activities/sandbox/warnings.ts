import { InputError, TrialError } from '../../core/errors';
import type { Pool } from '../../core/pool';
import type { Grading } from '../../core/request';
import { consentOf, resolveEnv } from '../task/host-env';
import { asVerifierTask, loadTaskSteps, type Task } from '../task/task';
import { obstacles, type Venue } from './runnable';

/** What only the back end's own tools can tell, such as what a Compose file asks for. */
async function vetting(given: Task, { provider }: Venue, pool: Pool): Promise<string[]> {
  const tasks = [given, ...loadTaskSteps(given.dir).flatMap((step) => asVerifierTask(step) ?? [])];
  try {
    for (const task of tasks.filter(({ environment }) => environment.composeFile !== undefined))
      await provider.vet?.({
        task,
        env: resolveEnv(task.environment.env, pool.allow_env),
        consent: consentOf(pool),
      });
    return [];
  } catch (error) {
    // `obstacles` names a variable that cannot be read.
    if (error instanceof TrialError) return [];
    if (error instanceof InputError) return [error.message];
    throw error;
  }
}

/** What would keep a task that loads from running here as it is written. */
export async function warningsFor(task: Task, grading: Grading, venue: Venue, pool: Pool): Promise<string[]> {
  const { ignored } = venue.provider.gaps(task);
  return [
    ...obstacles(task, { ...grading, agent: { name: 'bash' } }, venue),
    ...(await vetting(task, venue, pool)),
    ...(ignored.length > 0 ? [`The ${venue.sandbox} sandbox ignores ${ignored.join(', ')}.`] : []),
  ];
}
