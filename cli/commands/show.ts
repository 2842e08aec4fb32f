import { setTimeout as sleep } from 'node:timers/promises';
import { z } from 'zod';
import { Leases } from '../../activities/state/leases';
import { HostSilentError } from '../../client/errors';
import { Groups } from '../../client/groups';
import { describe } from '../../client/describe';
import { Listing } from '../../client/listing';
import type { Trials } from '../../client/trials';
import { trajectoryNow } from '../../client/watching';
import { overviewOf } from '../../core/checkpoints';
import { parseTrialId } from '../../core/request';
import { isFinal, type Progress, type Trial, type TrialResult } from '../../core/result';
import { nullIfDamaged } from '../../core/stored';
import type { Entry } from '../../core/trajectory';
import { logIn } from '../../core/turns';
import { named, trajectoryOf } from '../../reports/selection';
import { printSummary } from '../../reports/summary';
import { ageOf, plain, plural, setupOf, stateOf, trialTable, valueLines } from '../../reports/text';
import {
  checkpointLines,
  excerpt,
  forkLine,
  LONG_LINE,
  turnLines,
  verdictLines,
  type Excerpt,
} from '../../reports/transcript';
import { readLine } from '../../store/checkpoints';
import { openStore } from '../../store/open';
import { forkOfIn, readRequest } from '../../store/requests';
import { readRun } from '../../store/runs';
import { FILE, readGroup, readResult, readVerifierOutput, type Store } from '../../store/store';
import { parseFlags } from '../options/flag-values';
import { readSettings } from '../options/settings';
import { withTrials } from '../session';

const FOLLOW_MS = 1000;
const MAX_MEMBERS = 1000;

const flag = z.boolean().default(false);
const showSchema = z.object({ full: flag, json: flag, follow: flag });
const baselineSchema = z.object({ trial_ids: z.array(z.string()) });

function print(lines: string[]): void {
  if (lines.length > 0) console.log(plain(lines.join('\n')));
}

function progressLines(
  { doing, turn, since, command = '', waiting = '', last_error }: Progress,
  cut: Excerpt,
): string[] {
  const error = doing === 'retrying' && last_error !== null ? cut(last_error, '  ! ', 4) : [];
  return [
    '',
    `Now: ${doing}${doing === 'creating' || doing === 'verifying' ? '' : `, in turn ${turn}`}, for ${ageOf(since)}`,
    ...cut(command, '  $ ', 30),
    ...cut(waiting, '  ! ', 4),
    ...error,
  ];
}

/** Prints a trial as far as it has come. Each call adds only what is new. */
class Printer {
  private readonly cut: Excerpt;
  private printed?: Set<string>;
  private fork: TrialResult['fork_of'];

  constructor(
    private readonly store: Store,
    private readonly full: boolean,
  ) {
    this.cut = (text, prefix, maxLines) => excerpt(text, prefix, full ? Infinity : maxLines);
  }

  async add(trial: Trial, entries: Entry[], progress?: Progress): Promise<void> {
    const { store, cut } = this;
    if (!this.printed) {
      const stored = await readRequest(store, trial.id).catch(nullIfDamaged);
      const setup = setupOf(stored);
      this.fork = isFinal(trial) ? trial.fork_of : forkOfIn(stored);
      print([
        `${trial.id}: ${trial.status} (${stateOf(trial)}), task ${trial.task}, ${plural(trial.turns, 'turn')}`,
      ]);
      print(setup.length > 0 ? [setup.join(', ')] : []);
      if (this.fork) print([forkLine(this.fork)]);
      // A result lists its own.
      const line = isFinal(trial) ? null : await readLine(store, trial.id).catch(nullIfDamaged);
      if (line) print(checkpointLines(overviewOf(line)));
    }
    const printed = (this.printed ??= new Set());
    const isNew = (key: string): boolean => !printed.has(key) && !!printed.add(key);
    // A program's earlier turn may gain lines, so they are known by their turn and not by their place.
    let [heading, place] = ['', 0];
    const lines = turnLines(entries, cut, this.fork?.turn);
    print(
      lines.filter((line, at) => {
        if (line === '') [heading, place] = [lines[at + 1] ?? '', 0];
        return isNew(`${heading} ${place++} ${line}`);
      }),
    );
    if (isFinal(trial)) return this.end(trial, entries);
    if (progress && isNew(JSON.stringify({ ...progress, since: null }))) print(progressLines(progress, cut));
  }

  private async end(result: TrialResult, entries: Entry[]): Promise<void> {
    const { store, cut, full } = this;
    const [log, patch] = [logIn(entries), (await store.get(result.id, FILE.finalPatch))?.toString()];
    if (log.trim() !== '')
      print(['', "The program's log", ...cut(full ? log : log.replace(LONG_LINE, '$1…'), '  ', 20)]);
    if (patch !== undefined)
      print(['', patch === '' ? 'Patch: no changes' : 'Patch', ...cut(patch, '  ', 200)]);
    print(verdictLines(result, await readVerifierOutput(store, result), cut));
  }
}

async function showLive(
  trials: Trials,
  id: string,
  printer: Printer,
  dataDir: string,
  follow: boolean,
): Promise<void> {
  for (; ; await sleep(FOLLOW_MS)) {
    const trial = await trials.get(id);
    if (isFinal(trial)) return printer.add(trial, (await trajectoryOf(trials.store, id))?.entries ?? []);
    // This host's own journal needs no worker.
    const own = new Leases(dataDir).all(id).at(-1)?.readJournal();
    const asked = own
      ? null
      : await trajectoryNow(trials, id).catch((error: unknown) => {
          if (!(error instanceof HostSilentError)) throw error;
          console.error(error.message);
          return null;
        });
    await printer.add(trial, own ?? asked?.entries ?? [], asked?.progress ?? trial.progress);
    if (!follow) return;
  }
}

/** It has no record of its own. */
async function runsGroup(store: Store, id: string): Promise<object | null> {
  const first = await readResult(store, `${id}-0`).catch(nullIfDamaged);
  return first?.group === id
    ? { id, trial_ids: (await named(store, id)).found.map((result) => result?.id) }
    : null;
}

async function showMany(store: Store, name: string, record: object, json: boolean): Promise<void> {
  if (json) return console.log(JSON.stringify(record, null, 2));
  const { found } = await named(store, name);
  const results = found.filter((result) => result !== null);
  const setup = setupOf(results[0] ? await readRequest(store, results[0].id).catch(nullIfDamaged) : null);
  print([
    `${name}: ${results.length} of ${plural(found.length, 'trial')} finished`,
    ...(setup.length > 0 ? [setup.join(', ')] : []),
  ]);
  printSummary(results, console.log);
  print(valueLines(results, baselineSchema.safeParse(record).data?.trial_ids));
}

export async function main([given]: string[], flags: unknown): Promise<number> {
  const { full, json, follow } = parseFlags(showSchema, flags);
  const settings = readSettings(flags, { waiting: false });
  const id = parseTrialId(given);
  const store = await openStore(settings.trialsDir);
  const printer = new Printer(store, full);
  // What has finished needs no Temporal.
  const result = await readResult(store, id).catch(nullIfDamaged);
  const record = result
    ? null
    : ((await readRun(store, id)) ?? (await readGroup(store, id)) ?? (await runsGroup(store, id)));
  if (record) await showMany(store, id, record, json);
  else if (result && json) console.log(JSON.stringify(result, null, 2));
  else if (result) await printer.add(result, (await trajectoryOf(store, id))?.entries ?? []);
  else
    await withTrials(settings, async (trials) => {
      const isGroup = (await describe(trials.client, id))?.type === 'group';
      const runs = isGroup ? new Groups(trials) : trials;
      if (!isGroup && !json) return showLive(trials, id, printer, settings.dataDir, follow);
      const state = await (follow ? runs.result(id) : runs.get(id));
      if (json) return console.log(JSON.stringify(state, null, 2));
      const members = await new Listing(trials, settings.dataDir).list({ groups: [id], limit: MAX_MEMBERS });
      print([`${id}: a group, ${state.status}`, '', trialTable(members, true)]);
    });
  return 0;
}
