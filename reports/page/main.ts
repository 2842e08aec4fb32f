/** The report's script. It draws the page from the state in the address. */
import { detailId, OVERVIEW_ID, type Overview, type TrialDetail } from '../data';
import { fill, h, unpack } from './dom';
import { counted, whole } from './format';
import { Panel } from './panel';
import { resultsView } from './results';
import { runsView } from './runs';
import { go, readState } from './state';

class Page {
  private readonly search = h('input', {
    type: 'search',
    placeholder: 'Filter by task, id, label or error ( / )',
    ariaLabel: 'Filter',
  });
  private readonly content = h('div', '');
  private readonly panel = new Panel(this.search);
  private drawn = '';

  constructor(private readonly overview: Overview) {
    const { name, setup, trials, unfinished } = overview;
    const began = trials.map((trial) => trial.submitted_at).sort()[0] ?? '';
    const facts = [
      `${counted(trials.length, 'trial')} of ${counted(new Set(trials.map(({ task }) => task)).size, 'task')}`,
      ...(unfinished > 0 ? [`${whole(unfinished)} more unfinished`] : []),
      ...setup.slice(0, 5),
      new Date(began).toLocaleString(undefined, { dateStyle: 'medium', timeStyle: 'short' }),
    ];
    document.title = `${name} · trialflow`;
    const header = h(
      'header',
      '',
      h('div', '', h('h1', '', name), h('p', 'note', facts.join(' · '))),
      this.search,
    );
    fill(document.body.querySelector('main') ?? document.body, header, this.content, this.panel.element);
    this.search.oninput = () => go({ search: this.search.value, trial: '' }, 'replace');
    addEventListener('hashchange', () => void this.draw());
  }

  async draw(): Promise<void> {
    const { overview, panel } = this;
    const state = readState();
    const { trial, ...rest } = state;
    const run = (overview.runs?.find(({ name }) => name === state.run) ?? overview.runs?.[0])?.name;
    // Opening a trial leaves the list as it is, and where it is.
    if (this.drawn !== JSON.stringify(rest)) {
      this.search.value = state.search;
      const { elements, order } = resultsView(
        overview.trials.filter((row) => row.run === run),
        state,
      );
      fill(this.content, run !== undefined && runsView(overview, run), ...elements);
      panel.order = order;
    }
    this.drawn = JSON.stringify(rest);
    if (!overview.trials.some(({ id }) => id === trial)) return panel.hide();
    const detail = await unpack<TrialDetail>(detailId(trial));
    if (readState().trial === trial) panel.show(detail, overview.trials);
  }
}

void unpack<Overview>(OVERVIEW_ID).then((overview) => new Page(overview).draw());
