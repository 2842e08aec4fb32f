import { spawn } from 'node:child_process';
import { z } from 'zod';
import { InputError } from '../../core/errors';
import { findProgram } from '../../system/programs';
import { variable } from '../../system/variable';
import { parseFlags } from '../options/flag-values';
import { SERVE_DEFAULTS } from '../options/flags';
import { readSettings } from '../options/settings';
import { nextSignal, withTrials } from '../session';

function announce(gateway: string): void {
  console.log(`The dashboard is at ${gateway}/ui until Ctrl-C.`);
  const opener = process.stdout.isTTY
    ? findProgram(process.platform === 'darwin' ? 'open' : 'xdg-open')
    : undefined;
  if (opener !== undefined) spawn(opener, [`${gateway}/ui`], { stdio: 'ignore', detached: true }).unref();
}

export async function main(args: string[], flags: unknown): Promise<number> {
  const { dashboard, ...given } = parseFlags(z.looseObject({ dashboard: z.boolean().default(false) }), flags);
  if (dashboard) {
    // A gateway keeps nothing, so one more on a free port shows the same as any other.
    const gateway = { ...SERVE_DEFAULTS, host: '127.0.0.1', worker: false };
    return (await import('./serve.js')).main(args, { ...given, ...gateway }, announce);
  }
  if (variable('TEMPORAL_ADDRESS') !== undefined)
    throw new InputError(
      "TEMPORAL_ADDRESS is set, so there is no embedded server. Open that server's own UI, or add --dashboard.",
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
