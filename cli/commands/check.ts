import { z } from 'zod';
import { obstacles, type Venue } from '../../activities/sandbox/runnable';
import { consentOf, resolveEnv } from '../../activities/task/host-env';
import { asVerifierTask, loadTask, loadTaskSteps, type Task } from '../../activities/task/task';
import { InputError, TrialError } from '../../core/errors';
import type { Pool } from '../../core/pool';
import { plain } from '../../reports/text';
import { count, parseFlags } from '../options/flag-values';
import { gradingFrom, gradingSchema } from '../options/grading';
import { readSettings } from '../options/settings';
import { taskDirsFrom, venueOf } from '../options/tasks';

const checkSchema = gradingSchema.extend({ run: z.boolean().default(false), samples: count });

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

export async function main(args: string[], commandFlags: unknown): Promise<number> {
  const flags = parseFlags(checkSchema, commandFlags);
  const settings = readSettings(commandFlags, { waiting: false });
  const request = gradingFrom(flags);
  const tasks: Task[] = [];
  const venue = venueOf(settings);
  let unreadable = 0;
  for (const dir of taskDirsFrom(args, settings)) {
    try {
      const task = loadTask(dir);
      tasks.push(task);
      const { ignored } = venue.provider.gaps(task);
      const warnings = [
        ...obstacles(task, { ...request, agent: { name: 'bash' } }, venue),
        ...(await vetting(task, venue, settings.pool)),
        ...(ignored.length > 0 ? [`The ${venue.sandbox} sandbox ignores ${ignored.join(', ')}.`] : []),
      ];
      console.log(
        plain(
          [
            `${warnings.length > 0 ? 'warning' : 'ok     '}  ${dir}`,
            ...warnings.map((warning) => `         ${warning}`),
          ].join('\n'),
        ),
      );
    } catch (error) {
      if (!(error instanceof InputError)) throw error;
      unreadable++;
      console.log(plain(`error    ${error.message}`));
    }
  }
  if (!flags.run) return unreadable > 0 ? 1 : 0;
  const { proveSound } = await import('../batch/check-run.js');
  return Math.max(await proveSound(tasks, request, flags.samples, settings), unreadable > 0 ? 1 : 0);
}
