/** The dashboard of a live deployment, in a real browser. TRIALFLOW_TEST_SCREENSHOTS names a folder for pictures of it. */
import { afterAll, afterEach, beforeAll, beforeEach, expect, test } from '@jest/globals';
import { once } from 'node:events';
import { createServer } from 'node:http';
import { join } from 'node:path';
import type { Browser, Page } from 'playwright-core';
import { Deployment } from '../support/deployment';
import { eventually } from '../support/processes';
import { skipping } from '../support/skip';
import { startStuck } from '../support/stuck';
import { addForks, fillStore, MARKUP } from './store';

const { TRIALFLOW_TEST_CHROMIUM: executablePath, TRIALFLOW_TEST_SCREENSHOTS: pictures } = process.env;

skipping(executablePath ? undefined : 'TRIALFLOW_TEST_CHROMIUM names no browser').describe(
  'the dashboard',
  () => {
    const deployment = new Deployment({ sandbox: 'local' });
    let browser: Browser, page: Page, policy, troubles: string[];

    const open = (hash = '', url = deployment.url) => page.goto(`${url}/ui#${hash}`);
    const sees = (text, within = 'main') => page.locator(within).getByText(text).first().waitFor();
    const picture = (name) => pictures && page.screenshot({ path: join(pictures, `${name}.png`) });

    beforeAll(async () => {
      fillStore(deployment.trialsDir, 120);
      addForks(deployment.trialsDir);
      await deployment.start();
      policy = await startStuck(deployment, MARKUP);
      browser = await (
        await import('playwright-core')
      ).chromium.launch({ executablePath, args: ['--disable-gpu', '--disable-quic'] });
    }, 300_000);
    afterAll(async () => {
      await Promise.all([browser?.close(), deployment.close()]);
      policy?.close();
    });
    beforeEach(async () => {
      page = await browser.newPage({ viewport: { width: 1280, height: 900 } });
      page.setDefaultTimeout(60_000);
      troubles = [];
      page.on('pageerror', (error) => troubles.push(error.message)).on('dialog', (dialog) => dialog.accept());
    });
    afterEach(async () => {
      expect(await page.locator('img, b').count()).toBe(0);
      await page.close();
      expect(troubles).toEqual([]);
    });

    test('puts stuck trials first, with hosts, pauses and failures, and opens a live trial by keyboard', async () => {
      await open();
      await sees('4 of 8', '#hosts');
      await sees('retrying', '.live tr.stuck:first-child');
      await sees('kind=held', '#pauses');
      await sees(`HTTP 500: ${MARKUP}`, '#failures');
      await picture('overview');
      await page.getByRole('link', { name: 'asleep' }).press('Enter');
      await sees(`sleep 500 # ${MARKUP}`, 'aside .now');
      await sees('tee hello.txt', 'aside');
      expect(await page.getByRole('link', { name: 'Temporal' }).getAttribute('href')).toMatch(
        /\/workflows\/asleep$/,
      );
      await picture('live');
      await page.keyboard.press('Escape');
      await page.locator('aside').waitFor({ state: 'hidden' });
    });

    test('charts a run by step, and leads from it to tasks, results and a group side by side', async () => {
      await open('page=training');
      await page.locator('.chart').first().waitFor();
      expect(await page.locator('.chart').first().locator('circle').count()).toBe(12);
      await picture('training');
      await page.getByRole('link', { name: 'By weight version' }).click();
      await sees('No finished trial has a weight version.');
      await page.getByRole('link', { name: 'Tasks' }).click();
      await sees('Never solved: 14 of 121 tasks');
      await picture('tasks');
      await page.locator('#always').getByRole('link', { name: 'task-8', exact: true }).click();
      await sees('over 8 scored trials');
      await page.locator('.square').first().click();
      await sees('credited block +1.5', 'aside');
      await picture('results');
      await page.getByRole('link', { name: 'Side by side' }).click();
      await page.locator('.members > section').nth(7).waitFor();
      expect(page.url()).toContain('group=task-8');
      await picture('group');
    });

    test('draws the tree of forks, and leads through it', async () => {
      await open('trial=child');
      await sees('grandchild', '#forks');
      expect(await page.locator('.kin').allTextContents()).toEqual([
        'rootreward 0',
        'turn 1group value4 forks, value 0.25',
        'value-2reward 1',
        'turn 2childreward 1',
        'turn 3grandchildreward 0.5',
        'turn 3latereward 0',
      ]);
      await picture('forks');
      await page.getByRole('link', { name: 'value-1: reward 0' }).click();
      await page.locator('#forks strong', { hasText: 'value-1' }).waitFor();
    });

    test('fits a narrow screen, and names what is wrong with an address or a filter', async () => {
      await page.setViewportSize({ width: 380, height: 800 });
      for (const [hash, text] of [
        ['page=training', 'Solve rate'],
        ['page=results', 'Outcomes by cause'],
        ['', 'Live trials'],
      ]) {
        await open(hash);
        await sees(text);
        expect(await page.evaluate('document.documentElement.scrollWidth')).toBe(380);
      }
      await picture('narrow');
      await page.keyboard.press('/');
      await page.keyboard.type('run:absent\n');
      await sees('There is no run "absent"', '.banner');
      await open('page=results&filter=a%3Db&trial=absent');
      await sees('No finished trial matches');
      await sees('There is no trial "absent"', 'aside');
    });

    test('lets no other site read or act, and with a token asks for it', async () => {
      const site = createServer((_request, response) =>
        response.setHeader('content-type', 'text/html').end('Another site'),
      );
      await once(site.listen(0, '127.0.0.1'), 'listening');
      await page.goto(`http://127.0.0.1:${(site.address() as { port: number }).port}`);
      const tried = await page.evaluate(
        `Promise.allSettled([fetch('${deployment.url}/ui/api/overview'), fetch('${deployment.url}/v1/resume', { method: 'POST', mode: 'no-cors' })])
        .then(([read]) => read.status)`,
      );
      site.close();
      expect(tried).toBe('rejected');
      expect((await deployment.http('GET', '/v1/pause')).body.paused).toHaveLength(1);

      const guarded = deployment.cli(['ui', '--dashboard'], { env: { TRIALFLOW_TOKEN: 'sesame' } });
      await open('', (await guarded.logged('gateway ready')).url);
      await page.getByLabel('Token').fill('wrong');
      await page.keyboard.press('Enter');
      await sees('That token was refused.');
      await picture('login');
      await page.getByLabel('Token').fill('sesame');
      await page.keyboard.press('Enter');
      await sees('asleep', '#live');
    });

    test("recovers from its gateway's restart, then cancels, resumes and pauses", async () => {
      await open('trial=held');
      await sees('paused', 'aside .now');
      await deployment.gateway.stop('SIGKILL');
      await sees('The gateway does not answer', '.banner');
      await deployment.startGateway();
      await page.locator('.banner').waitFor({ state: 'hidden' });
      await page.getByRole('button', { name: 'Resume' }).dispatchEvent('click');
      await sees('reward 1', 'aside');
      await page.keyboard.press('Escape');
      await page.getByRole('button', { name: 'Cancel hung' }).click();
      expect((await deployment.result('hung')).status).toBe('aborted');
      await page.getByRole('button', { name: 'Pause every trial' }).click();
      await eventually(
        'the pause',
        async () => JSON.stringify((await deployment.http('GET', '/v1/pause')).body.paused) === '[{}]',
      );
    });
  },
);
