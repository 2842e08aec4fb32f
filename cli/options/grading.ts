/** The flags that say how work is graded, which `run`, `regrade`, `check` and `serve` share. */
import { z } from 'zod';
import { parseTrialRequest } from '../../core/request-checks';
import type { Grading } from '../../core/request';

export const gradingSchema = z.object({
  verify: z.enum(['task', 'fresh'], 'must be one of task, fresh').optional(),
  dropTestChanges: z.boolean().default(false),
  pruneGitFuture: z.boolean().default(false),
  network: z.boolean().default(true),
  testPath: z.array(z.string()).default([]),
  notTestPath: z.array(z.string()).default([]),
});

/** The flags add to what is `inForce`. */
export function gradingFrom(flags: z.output<typeof gradingSchema>, inForce?: Grading): Grading {
  const guards = {
    drop_test_changes: flags.dropTestChanges || !!inForce?.guards.drop_test_changes,
    prune_git_future: flags.pruneGitFuture || !!inForce?.guards.prune_git_future,
    no_network: !flags.network || !!inForce?.guards.no_network,
  };
  const grading: Grading = {
    verify: flags.verify ?? (guards.drop_test_changes ? 'fresh' : (inForce?.verify ?? 'task')),
    guards,
    test_paths: {
      also: [...(inForce?.test_paths.also ?? []), ...flags.testPath],
      except: [...(inForce?.test_paths.except ?? []), ...flags.notTestPath],
    },
  };
  parseTrialRequest({ ...grading, task: 'any', agent: { name: 'nop' } }, {});
  return grading;
}
