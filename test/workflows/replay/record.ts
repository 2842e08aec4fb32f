/**
 * Records test/histories from real trials on Docker: `npm run build && npx tsx test/workflows/replay/record.ts [NAME...]`.
 * A history that stops replaying means that an upgrade would break running trials, so guard the change with
 * Temporal's `patched` and keep the history. Record again only for a new path, or for a break that is intended.
 */
import { deepStrictEqual } from 'node:assert';
import { execFile } from 'node:child_process';
import { mkdirSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { promisify } from 'node:util';
import pLimit from 'p-limit';
import { findTemporalBinary } from '../../../temporal/binary';
import { Stage } from '../../support/stage';
import setUp from '../../support/global-setup';
import tearDown from '../../support/global-teardown';
import { whyMissing } from '../../support/sandboxes';
import { SCENARIOS } from './scenarios';
import { scrub } from './scrub';

const HISTORIES = join(__dirname, '..', '..', 'histories');

/** The part of `actual` that `shape` has keys for. */
const partOf = (actual, shape) =>
  shape !== null && typeof shape === 'object'
    ? Object.fromEntries(Object.keys(shape).map((key) => [key, partOf(actual?.[key], shape[key])]))
    : actual;

async function withStage<T>(flags: string[], use: (stage: Stage) => Promise<T>) {
  const stage = new Stage({ flags });
  try {
    return await use(await stage.start());
  } finally {
    await stage.close();
  }
}

async function record(stage: Stage, name: string) {
  const { play, expected } = SCENARIOS[name];
  deepStrictEqual(partOf(await play(stage, name), expected), partOf(expected, expected));
  // The result is in the store a moment before the workflow closes.
  await stage.temporal.workflow.getHandle(name).result();
  const { stdout } = await promisify(execFile)(
    findTemporalBinary(),
    ['workflow', 'show', '--address', stage.temporalAddress, '--workflow-id', name, '--output', 'json'],
    // Neither the operator's variables nor their CLI profile may apply to this server.
    { env: { HOME: stage.dataDir }, maxBuffer: 2 ** 26 },
  );
  writeFileSync(join(HISTORIES, `${name}.json`), scrub(stdout));
  console.log(`recorded ${name}`);
}

async function main(asked: string[]) {
  const names = asked.length > 0 ? asked : Object.keys(SCENARIOS);
  const unknown = names.find((name) => !(name in SCENARIOS));
  if (unknown) throw new Error(`There is no scenario "${unknown}" in test/workflows/replay/scenarios.ts.`);
  mkdirSync(HISTORIES, { recursive: true });
  await setUp();
  try {
    const noDocker = whyMissing('docker');
    if (noDocker) throw new Error(noDocker);
    const limit = pLimit(4);
    await withStage([], (shared) =>
      Promise.all(
        names.map((name) =>
          limit(() => {
            const { flags } = SCENARIOS[name];
            return flags ? withStage(flags, (own) => record(own, name)) : record(shared, name);
          }).catch((error) => {
            console.error(`FAILED ${name}:`, error);
            process.exitCode = 1;
          }),
        ),
      ),
    );
  } finally {
    tearDown();
  }
}

void main(process.argv.slice(2));
