import Docker from 'dockerode';
import { setTimeout as sleep } from 'node:timers/promises';
import { InputError, messageOf } from '../../../core/errors';
import { endpoint } from './endpoint';

/** How to wait while the engine is creating or removing the same container for someone else. */
export const BUSY = { tries: 600, delayMs: 50 };

export function dockerEngine(): Docker {
  const { options } = endpoint();
  try {
    return new Docker(options);
  } catch (error) {
    throw new InputError(
      `DOCKER_HOST=${process.env.DOCKER_HOST ?? ''} is not a Docker address: ${messageOf(error)}`,
    );
  }
}

/** Returns whether it was this call that removed it. */
export async function removeContainer(docker: Docker, name: string): Promise<boolean> {
  // 409: the engine is removing it already, and it is not gone until that ends.
  for (let tries = 0; ; tries++) {
    try {
      await docker.getContainer(name).remove({ force: true, v: true });
      return true;
    } catch (error) {
      if (statusOf(error) === 404) return false;
      if (statusOf(error) !== 409 || tries === BUSY.tries) throw error;
      await sleep(BUSY.delayMs);
    }
  }
}

export function statusOf(error: unknown): number | undefined {
  return (error as { statusCode?: number } | undefined)?.statusCode;
}

/** For `.catch`: these HTTP statuses of the engine are null, and any other error stands. */
export function nullOn(...statuses: number[]): (error: unknown) => null {
  return (error) => {
    if (statuses.includes(statusOf(error) ?? 0)) return null;
    throw error;
  };
}
