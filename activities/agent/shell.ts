import { z } from 'zod';
import { insist } from '../sandbox/housekeeping/housekeep';
import { loginEnvironment } from '../sandbox/housekeeping/login-env';
import type { Sandbox } from '../sandbox/sandbox';
import { sh } from '../sandbox/shell';
import type { Attempt } from '../state/attempt';

const loginSchema = z.object({ version: z.literal(1), env: z.record(z.string(), z.string()).nullable() });

/**
 * Shows that commands can run as the agent's user before the policy has given one, so that the policy is not blamed if none can.
 * With `asLogin`, gives what a login shell adds to their environment. That is worked out once, before the policy can change it.
 */
export async function openShell(
  sandbox: Sandbox,
  context: Attempt,
  user: string | undefined,
  asLogin: boolean,
): Promise<Record<string, string> | null> {
  // Preparing the sandbox has shown as much for trialflow's own user.
  if (user !== sandbox.admin)
    await insist(
      sandbox,
      context,
      'enter the working directory as the agent',
      sh`cd -- ${sandbox.paths.workdir}`,
      { user },
    );
  if (!asLogin) return null;
  const { env } = await context.markers.loginEnvironment(user)(loginSchema, async () => ({
    version: 1 as const,
    env: await loginEnvironment(sandbox, context, user),
  }));
  return env;
}
