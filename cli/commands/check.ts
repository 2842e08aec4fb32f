import { z } from 'zod';
import { warningsFor } from '../../activities/sandbox/warnings';
import { loadTask, type Task } from '../../activities/task/task';
import { InputError } from '../../core/errors';
import { plain } from '../../reports/text';
import { count, parseFlags } from '../options/flag-values';
import { gradingFrom, gradingSchema } from '../options/grading';
import { readSettings } from '../options/settings';
import { taskDirsFrom, venueOf } from '../options/tasks';

const checkSchema = gradingSchema.extend({ run: z.boolean().default(false), samples: count });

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
      const warnings = await warningsFor(task, request, venue, settings.pool);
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
