/** Follows the walk-through as a reader would. The files, the commands and what they print all come from the page. */
import { expect } from '@jest/globals';
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { startPolicy, SUBMIT } from '../support/policy';
import { needsSandbox } from '../support/skip';
import { blocks, WALKTHROUGH } from './manual';
import { Terminal } from './terminal';

const RUN_ID = /count-errors-[0-9a-f]{8}/g;
const onPage = (language: RegExp) =>
  blocks(language).flatMap(({ page, code }) => (page === WALKTHROUGH ? code : []));
const linesOf = (text: string) => text.replace(RUN_ID, 'RUN').split('\n').filter(Boolean);

needsSandbox('docker').test('the walk-through prints what its page says', async () => {
  const policy = await startPolicy(({ turn, body }) => {
    const pattern = body.seed === 1 ? 'ERROR' : "'^ERROR'";
    return ['cat app.log', `grep -c ${pattern} app.log >answer.txt`, SUBMIT][turn];
  });
  const terminal = new Terminal(0, 'docker');
  try {
    await terminal.open();
    // The reader copies an id from the table, where the test looks it up.
    const script = onPage(/^sh$/)
      .join('')
      .replace('http://127.0.0.1:8000/v1', policy.url)
      .replace(RUN_ID, `$(trialflow ls --limit 1 --json | grep -oE '${RUN_ID.source}' | sed -n 1p)`);
    const printed = linesOf((await terminal.run(script)).replaceAll(terminal.cwd, '…'));

    const shown = linesOf(onPage(/^text$/).join(''));
    expect(shown.length).toBeGreaterThan(10);
    for (const line of shown) {
      expect(printed).toContain(line);
      printed.splice(0, printed.indexOf(line) + 1);
    }
    expect(readFileSync(join(terminal.cwd, 'first.html'), 'utf8')).toContain('count-errors');
  } finally {
    policy.close();
    await terminal.deployment.close();
  }
});
