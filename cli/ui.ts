import { variable } from '../activities/variable';
import { InputError } from '../core/errors';
import { nextSignal, withTrials } from './session';
import { readSettings } from './settings';

export async function main(_args: string[], flags: unknown): Promise<number> {
  if (variable('TEMPORAL_ADDRESS') !== undefined)
    throw new InputError(
      "TEMPORAL_ADDRESS is set, so there is no embedded server. Open that server's own UI.",
    );
  const stopped = nextSignal();
  await withTrials(readSettings(flags, { waiting: false }), async (_trials, { uiUrl }) => {
    console.log(`The Temporal UI is at ${uiUrl}/namespaces/default/workflows until Ctrl-C.`);
    const keepAlive = setInterval(() => undefined, 60_000);
    await stopped;
    clearInterval(keepAlive);
  });
  return 0;
}
