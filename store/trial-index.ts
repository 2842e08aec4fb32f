/**
 * A SQLite index of a store's results, in the data directory. The store stays the truth: the index is made from it, and may be deleted.
 * Each machine has its own, so no two write the same thing.
 */
import Database from 'libsql';
import { mkdirSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import pLimit from 'p-limit';
import { sha256 } from '../core/digest';
import { codeOf } from '../core/errors';
import { labelTerms } from '../core/names';
import type { TrialResult } from '../core/result';
import { rowOf, type StepRow, type TaskTally, type TrialRow } from '../core/rows';
import { passOver } from '../core/stored';
import { remembered } from '../system/remembered';
import { FILE, readResult, type Store } from './store';

const PARENT = "json_extract(json, '$.fork_of.trial')";

/** Another schema takes another file name. A new SQL index need not, since SQLite keeps it up under an earlier release too. */
const SCHEMA = `
  PRAGMA busy_timeout = 10000; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;
  CREATE TABLE IF NOT EXISTS trials (
    id TEXT PRIMARY KEY, at INTEGER, task TEXT, grp TEXT, status TEXT, reward REAL, turns INTEGER, tokens INTEGER, step TEXT, weights TEXT
  );
  CREATE INDEX IF NOT EXISTS by_time ON trials (at, id);
  CREATE INDEX IF NOT EXISTS by_task ON trials (task, at, id);
  CREATE INDEX IF NOT EXISTS by_status ON trials (status, at, id);
  CREATE INDEX IF NOT EXISTS by_group ON trials (grp);
  CREATE TABLE IF NOT EXISTS rows (id TEXT PRIMARY KEY, json TEXT);
  CREATE INDEX IF NOT EXISTS by_parent ON rows (${PARENT}) WHERE ${PARENT} IS NOT NULL;
  CREATE TABLE IF NOT EXISTS labels (term TEXT, at INTEGER, id TEXT, PRIMARY KEY (term, at, id)) WITHOUT ROWID;
  CREATE INDEX IF NOT EXISTS by_id ON labels (id, term);
  CREATE TABLE IF NOT EXISTS others (id TEXT PRIMARY KEY, file TEXT);
  CREATE TABLE IF NOT EXISTS notes (name TEXT PRIMARY KEY, value REAL);`;

const BATCH = 256;
/** Labels are counted this far, to find the rarest. */
const SAMPLED = 1000;

export interface IndexFilter {
  /** All must match. */
  labels?: Record<string, string> | undefined;
  status?: string | undefined;
  task?: string | undefined;
  groups?: string[] | undefined;
  minReward?: number | undefined;
  maxReward?: number | undefined;
}

type Value = string | number | null;

function open(path: string): Database.Database {
  const db = new Database(path);
  db.exec(SCHEMA);
  return db;
}

export class TrialIndex {
  private readonly db: Database.Database;
  private readonly statements = new Map<string, Database.Statement>();
  private readonly few = pLimit(32);

  constructor(
    private readonly store: Store,
    dataDir: string,
    /** Hears of each result that cannot be read. */
    private readonly warn: (message: string) => void,
  ) {
    mkdirSync(join(dataDir, 'index'), { recursive: true });
    const path = join(dataDir, 'index', `${sha256(store.location).slice(0, 16)}.v1.db`);
    try {
      this.db = open(path);
    } catch (error) {
      if (!/NOTADB|CORRUPT/.test(String(codeOf(error)))) throw error;
      for (const suffix of ['', '-wal', '-shm']) rmSync(path + suffix, { force: true });
      this.db = open(path);
    }
  }

  /** A number that is kept from one process to the next. */
  note(name: string): number | undefined {
    return this.all<{ value: number }>('SELECT value FROM notes WHERE name = ?', name)[0]?.value;
  }

  setNote(name: string, value: number): void {
    this.run('REPLACE INTO notes VALUES (?, ?)', name, value);
  }

  /** When the indexed result of this id came. */
  finishedAt(id: string): number | undefined {
    return this.all<{ at: number }>('SELECT at FROM trials WHERE id = ?', id)[0]?.at;
  }

  /** Reads these ids from the store again. Gives those that it has nothing finished for. */
  async read(ids: string[]): Promise<string[]> {
    const unfinished: string[] = [];
    const look = async (id: string): Promise<TrialResult | string | undefined> => {
      const result = await readResult(this.store, id).catch(passOver(this.warn));
      if (result) return result;
      for (const file of [FILE.group, FILE.run]) if (await this.store.has(id, file)) return file;
      return void unfinished.push(id);
    };
    for (let start = 0; start < ids.length; start += BATCH) {
      const some = ids.slice(start, start + BATCH);
      const found = await Promise.all(some.map((id) => this.few(() => look(id))));
      this.db.transaction(() => some.forEach((id, at) => this.replace(id, found[at]))).immediate();
    }
    return unfinished;
  }

  /** Compares the store's ids with its own, and reads only those that differ. Gives how long that takes when little has changed. */
  async reconcile(): Promise<number> {
    const startedAt = performance.now();
    const known = new Set(
      this.all<{ id: string }>('SELECT id FROM trials UNION ALL SELECT id FROM others').map(({ id }) => id),
    );
    const added = (await this.store.ids()).filter((id) => !id.startsWith('_') && !known.delete(id));
    const listedAt = performance.now();
    const differing = [...added, ...known];
    const unfinished = await this.read(differing);
    return (
      listedAt - startedAt + ((performance.now() - listedAt) * unfinished.length) / (differing.length || 1)
    );
  }

  /** Newest first. */
  rows(filter: IndexFilter, limit: number, offset = 0): TrialRow[] {
    const { source, order, values } = this.sourceOf(filter);
    const page = `SELECT t.id, t.at ${source} ORDER BY ${order}.at DESC, ${order}.id DESC LIMIT ? OFFSET ?`;
    const sql = `SELECT json FROM (${page}) page CROSS JOIN rows USING (id) ORDER BY page.at DESC, id DESC`;
    return this.all<{ json: string }>(sql, ...values, limit, offset).map(
      ({ json }) => JSON.parse(json) as TrialRow,
    );
  }

  /** The trials that were forked from this id, in no order. */
  forks(id: string, limit: number): TrialRow[] {
    return this.all<{ json: string }>(`SELECT json FROM rows WHERE ${PARENT} = ? LIMIT ?`, id, limit).map(
      ({ json }) => JSON.parse(json) as TrialRow,
    );
  }

  /** In no order. Trials outside any group are compared with the others of their task. */
  steps(filter: IndexFilter, by: 'step' | 'weights'): StepRow[] {
    const { source, values } = this.sourceOf(filter);
    const groups = `SELECT t.${by} AS step, count(*) AS trials, count(reward) AS scored, sum(reward) AS reward,
        sum(reward >= 1) AS solved, sum(iif(reward IS NULL, NULL, turns)) AS turns, sum(iif(reward IS NULL, NULL, tokens)) AS tokens,
        iif(count(reward) > 1, min(reward) = max(reward), NULL) AS flat, sum(status = 'failed') AS failed
      ${source} AND t.${by} IS NOT NULL GROUP BY t.${by}, coalesce(grp, task)`;
    const means = ['reward', 'solved', 'turns', 'tokens'].map(
      (name) => `1.0 * sum(${name}) / sum(scored) AS ${name}`,
    );
    return this.all(
      `SELECT step, sum(trials) AS trials, ${means.join()}, avg(flat) AS flat, 1.0 * sum(failed) / sum(trials) AS failed
      FROM (${groups}) GROUP BY step`,
      ...values,
    );
  }

  tasks(filter: IndexFilter): TaskTally[] {
    const { source, values } = this.sourceOf(filter);
    const tally = 'task, count(*) AS scored, sum(reward >= 1) AS solved';
    return this.all(`SELECT ${tally} ${source} AND reward IS NOT NULL GROUP BY task`, ...values);
  }

  runNames(): string[] {
    return this.all<{ id: string }>('SELECT id FROM others WHERE file = ?', FILE.run).map(({ id }) => id);
  }

  close(): void {
    this.db.close();
  }

  private replace(id: string, found: TrialResult | string | undefined): void {
    for (const table of ['trials', 'rows', 'labels', 'others'])
      this.run(`DELETE FROM ${table} WHERE id = ?`, id);
    if (typeof found === 'string') this.run('INSERT INTO others VALUES (?, ?)', id, found);
    if (typeof found !== 'object') return;
    const { task, group, status, reward, turns, usage, labels, weight_versions } = found;
    const at = Date.parse(found.finished_at);
    const [tokens = null, step = null, weights = null] = [
      usage?.completion_tokens,
      labels.step,
      weight_versions?.min,
    ];
    this.run(
      'INSERT INTO trials VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)',
      id,
      at,
      task,
      group,
      status,
      reward,
      turns,
      tokens,
      step,
      weights,
    );
    this.run('INSERT INTO rows VALUES (?, ?)', id, JSON.stringify({ ...rowOf(found), id }));
    for (const term of labelTerms(labels)) this.run('INSERT INTO labels VALUES (?, ?, ?)', term, at, id);
  }

  /** The FROM and WHERE of a filter. The rarest label leads, in its order of time, so that a page ends as soon as it is full. */
  private sourceOf(filter: IndexFilter): { source: string; order: string; values: Value[] } {
    const size = (term: string): number =>
      this.all<{ n: number }>(
        'SELECT count(*) AS n FROM (SELECT 1 FROM labels WHERE term = ? LIMIT ?)',
        term,
        SAMPLED,
      )[0]?.n ?? 0;
    const terms = labelTerms(filter.labels ?? {}).map((term) => ({ term, size: size(term) }));
    const [rarest] = terms.toSorted((a, b) => a.size - b.size);
    const isNarrower = (filter.task ?? filter.groups) !== undefined && rarest?.size === SAMPLED;
    const lead = isNarrower ? undefined : rarest;
    const tests: [string, Value | undefined][] = [
      ...terms.map((each): [string, Value] => [
        each === lead ? 'l.term = ?' : 'EXISTS (SELECT 1 FROM labels WHERE id = t.id AND term = ?)',
        each.term,
      ]),
      ['t.status = ?', filter.status],
      ['t.task = ?', filter.task],
      ['t.grp IN (SELECT value FROM json_each(?))', filter.groups && JSON.stringify(filter.groups)],
      ['t.reward >= ?', filter.minReward],
      ['t.reward <= ?', filter.maxReward],
    ];
    const used = tests.flatMap(([test, value]) => (value === undefined ? [] : { test, value }));
    const tables = lead ? 'labels l CROSS JOIN trials t ON t.id = l.id' : 'trials t';
    return {
      source: `FROM ${tables} WHERE ${['1', ...used.map(({ test }) => test)].join(' AND ')}`,
      order: lead ? 'l' : 't',
      values: used.map(({ value }) => value),
    };
  }

  private prepared(sql: string): Database.Statement {
    return remembered(this.statements, sql, () => this.db.prepare(sql));
  }

  private all<Row>(sql: string, ...values: Value[]): Row[] {
    return this.prepared(sql).all(values) as Row[];
  }

  private run(sql: string, ...values: Value[]): void {
    this.prepared(sql).run(values);
  }
}
