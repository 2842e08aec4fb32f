/** The page of a run of 2,000 trials, in a real browser. */
import { afterAll, afterEach, beforeAll, beforeEach, expect, test } from '@jest/globals';
import { join } from 'node:path';
import { fileURLToPath, pathToFileURL } from 'node:url';
import type { Browser, Page } from 'playwright-core';
import { runCli } from '../support/processes';
import { skipping } from '../support/skip';
import { tempDir } from '../support/tasks';
import { addForks, fillStore, MARKUP } from './store';

const executablePath = process.env.TRIALFLOW_TEST_CHROMIUM;
const TASKS = 250;

skipping(executablePath ? undefined : 'TRIALFLOW_TEST_CHROMIUM names no browser').describe(
  'the report',
  () => {
    let browser: Browser;
    let page: Page;
    let url: string;
    let troubles: string[];

    const texts = (selector) => page.locator(selector).allTextContents();
    const rows = (selector) =>
      page
        .locator(`${selector} tbody tr`)
        .evaluateAll((found) => found.map((row) => [...row.children].map((cell) => cell.textContent)));
    const opened = (id) => page.locator('aside').getByRole('heading', { name: id, exact: true }).waitFor();

    beforeAll(async () => {
      const file = join(tempDir(), 'report.html');
      const { location } = fillStore(tempDir(), TASKS);
      const { stdout } = await runCli([
        'report',
        '--out',
        file,
        '--trials-dir',
        location,
        '--data-dir',
        tempDir(),
      ]);
      expect(stdout).toContain('Wrote a report of 2000 trials');
      url = pathToFileURL(file).href;
      const { chromium } = await import('playwright-core');
      browser = await chromium.launch({ executablePath, args: ['--disable-gpu', '--disable-quic'] });
    }, 600_000);
    afterAll(() => browser.close());

    beforeEach(async () => {
      page = await browser.newPage();
      troubles = [];
      page.on('pageerror', (error) => troubles.push(error.message));
      page.on('console', (message) => troubles.push(message.text()));
      page.on('request', (request) => request.url().startsWith(url) || troubles.push(request.url()));
      await page.goto(url);
      await page.locator('.tiles').waitFor();
    });
    afterEach(async () => {
      await page.close();
      expect(troubles).toEqual([]);
    });

    test('sums up outcomes and time, and again for a search', async () => {
      expect((await rows('#outcomes')).slice(-2)).toEqual([
        ['policy_server', 'failed', '', '31', '–'],
        ['cancelled', 'aborted', '', '31', '–'],
      ]);
      expect(await rows('#time')).toContainEqual([
        'Edit credit',
        expect.stringMatching(/%$/),
        '6.7 h',
        '12.0 s',
        '12.0 s',
      ]);
      await page.keyboard.press('/');
      await page.keyboard.type('task-4');
      expect((await texts('.tile .value')).slice(0, 4)).toEqual(['0.5', '50.0%', '100%', '0']);
      expect((await rows('.tasks')).map((row) => row.slice(0, 3))).toEqual([['task-4', '0.5', '4 of 8']]);
    });

    test('draws a long list as it is scrolled to, and sorts all of it', async () => {
      expect(await page.locator('.tasks tbody tr').count()).toBe(100);
      for (const count of [200, TASKS]) {
        await page.keyboard.press('End');
        await page
          .locator('.tasks tbody tr')
          .nth(count - 1)
          .waitFor();
      }
      await page.getByRole('button', { name: 'Trials', exact: true }).click();
      await page.getByRole('button', { name: 'Trial', exact: true }).click();
      await page.getByRole('button', { name: 'Trial ↑' }).click();
      expect((await rows('.trials'))[0][0]).toBe('task-249-7');
    });

    test('lists the trials of a cause, steps through them by key, and goes back', async () => {
      await page.locator('#outcomes').getByText('policy_server').click();
      expect(await page.locator('.tasks .square:not(.faded)').count()).toBe(31);
      await page.locator('.tasks .square.failed').first().click();
      await opened('task-2-3');
      expect(await texts('aside .alert')).toEqual([`policy_server: HTTP 500: ${MARKUP}`]);
      await page.keyboard.press('ArrowRight');
      await opened('task-10-3');
      await page.goBack();
      await page.locator('aside').waitFor({ state: 'hidden' });
      expect(page.url()).toBe(`${url}#cause=policy_server`);
    });

    test('marks the credited block in the turns and the diff of a linked trial, whose text stays text', async () => {
      await page.goto(`${url}#trial=task-1-0`);
      await opened('task-1-0');
      await page.locator('.diff .added').first().waitFor();
      expect(await texts('.turn.credited h4')).toEqual([
        expect.stringMatching(/^Turn 1credited block \+1.5± src\/café a.py/),
      ]);
      expect(await texts('.file.credited code')).toEqual(['src/café a.py']);
      for (const selector of [
        '.tasks',
        'aside nav',
        '.prose',
        '.command',
        '.turn .output',
        '.diff .added',
        '#verifier',
      ])
        expect((await texts(selector)).join()).toContain(MARKUP);
      expect(await page.locator('img, b').count()).toBe(0);
      expect(await page.title()).toBe('made-up · trialflow');
    });

    test('draws forks whose parents are outside the selection or deleted, and marks their turns', async () => {
      const places = ['--trials-dir', addForks(tempDir()).location, '--data-dir', tempDir()];
      await runCli(['report', '--label', 'shown=yes', '--out', `${fileURLToPath(url)}.html`, ...places]);
      await page.goto(`${url}.html#trial=child`);
      await opened('child');
      expect(await texts('.kin')).toEqual([
        'rootreward 0, not in this report',
        'turn 1group value1 fork, value 0.25',
        'value-2reward 1, not in this report',
        'turn 2childreward 1',
      ]);
      expect(await page.locator('.family a').count()).toBe(0);
      expect((await texts('.turn h4')).map((text) => text.replace(/(±|model).*/, ''))).toEqual([
        'Turn 0inheritedcheckpoint',
        'Turn 1inherited',
        'Turn 2checkpoint',
        'Turn 3inexact checkpoint',
      ]);
      expect(await rows('#moves')).toEqual([['a1b2', `host_lost: ${MARKUP}`, 'turn 2', '1']]);
      await page.goto(`${url}.html#trial=orphan`);
      await opened('orphan');
      expect(await texts('.kin')).toEqual(['gonedeleted', 'turn 1orphanreward 1']);
    });
  },
);
