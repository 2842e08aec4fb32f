import type { Environment } from '../../task/environment';
import type { Sandbox } from '../sandbox';
import type { Caller } from './housekeep';

/** Each phase sets its own mode as it starts, so none depends on how the one before ended. */
export async function enterNetwork(
  sandbox: Sandbox,
  caller: Caller,
  environment: Environment,
  network = environment.network,
): Promise<void> {
  if (!environment.switchesNetwork) return;
  caller.assertCurrent();
  await sandbox.setNetwork(network);
}
