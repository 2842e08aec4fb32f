import { existsSync } from 'node:fs';
import { join } from 'node:path';
import { createProvider } from '../../activities/sandbox/providers';
import type { Venue } from '../../activities/sandbox/runnable';
import { findTaskDirs } from '../../activities/task/find';
import type { Task } from '../../activities/task/task';
import type { Settings } from './settings';

/** Each argument is a task's folder, a folder of tasks, or a name in the tasks directory. */
export function taskDirsFrom(args: string[], { tasksDir }: Settings): string[] {
  const located = args.map((arg) =>
    !existsSync(arg) && tasksDir !== undefined && existsSync(join(tasksDir, arg)) ? join(tasksDir, arg) : arg,
  );
  return [...new Set(located.flatMap(findTaskDirs))];
}

export function venueOf(settings: Settings): Venue {
  const { sandbox, allow_env: allowEnv } = settings.pool;
  return { sandbox, allowEnv, provider: createProvider(sandbox, settings) };
}

/** A worker's log says so too, but a batch keeps that in a file. The local sandbox promises nothing in any case. */
export function warnOfGaps(tasks: Task[], { sandbox, provider }: Venue): void {
  const ignored = new Set(tasks.flatMap((task) => provider.gaps(task).ignored));
  if (ignored.size > 0 && sandbox !== 'local')
    console.error(`On this machine the ${sandbox} sandbox does not enforce ${[...ignored].join(', ')}.`);
}
